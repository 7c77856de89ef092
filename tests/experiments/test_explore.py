"""The live page, in a browser, against what the library gives."""

import contextlib
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest
from playwright.sync_api import expect

import interp
from experiments import explore
from experiments.explore.entry import EXAMPLE

pytestmark = pytest.mark.slow
PATIENCE = 90_000  # milliseconds, for a busy machine


@contextlib.contextmanager
def serving(*options, before=()):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = "from experiments.cli import main; main()"
    command = [sys.executable, "-c", script, *before, "explore", "--no-browser"]
    command += ["--port", str(port)]
    server, url = (
        psutil.Popen([*command, *options], stdin=subprocess.DEVNULL),
        f"http://127.0.0.1:{port}",
    )
    try:
        for _ in range(400):
            with contextlib.suppress(OSError), urllib.request.urlopen(url):
                break
            time.sleep(0.25)
        assert {c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"} == {
            "127.0.0.1"
        }
        yield url
        everyone = [server, *server.children(recursive=True)]
        server.send_signal(signal.SIGINT)
        assert psutil.wait_procs(everyone, timeout=60)[1] == []
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            server.kill()


@pytest.fixture(scope="module")
def url(browser):
    with serving() as url:
        yield url


@pytest.fixture
def open_tab(browser):
    context, outside = browser.new_context(viewport={"width": 1280, "height": 900}), []
    context.set_default_timeout(PATIENCE)
    expect.set_options(timeout=PATIENCE)

    def open_(url):
        page, own = context.new_page(), (url, "data:", "blob:")
        page.on(
            "request", lambda request: request.url.startswith(own) or outside.append(request.url)
        )
        page.goto(url)
        page.wait_for_selector("iframe")
        return page

    yield open_
    context.close()
    assert outside == []


def expect_line(page, title, names):
    page.wait_for_function(
        """([title, names]) => names == [...document.querySelectorAll(
            `#answer [data-line="${title}"] .cell`)].map(cell => cell.title)
            .filter(name => !name.startsWith("<")).join("|")""",
        arg=[title, "|".join(names)],
    )


def type_in(page, text):
    page.locator("input[type=text]").fill(text)
    page.keyboard.press("Enter")


def items_said(model, text):
    names = model.to_str_tokens(model.generate(model.to_tokens(text)))
    prompt_size = names.index("<eos>") + 1
    return [name for name in names[prompt_size:] if not name.startswith("<")]


def click_token(page, place):
    page.locator("#answer [data-line=model] .cell").nth(place).click()


def test_switches_change_this_tab_alone_as_the_library_says(
    url, open_tab, trained, capsys, tmp_path, monkeypatch
):
    page, other = open_tab(url), open_tab(url)
    intact, sample = items_said(trained, EXAMPLE), trained.suite.sample(30, 10)
    expect_line(page, "model", intact)
    page.get_by_role("switch").nth(4).click()
    for method, reference in (("zero", None), ("mean", sample)):
        page.get_by_role("radio", name=method).click()
        with interp.ablate(trained, "L1H2", method, reference=reference):
            said = items_said(trained, EXAMPLE)
            exact = (
                interp.evaluate(trained, sample, "free").groupby("task", sort=False)["exact"].mean()
            )
        assert said != intact
        expect_line(page, "model", said)
        expect(page.locator("#accuracy tbody tr:last-child td")).to_have_text(
            [f"{x:.0%}" for x in exact]
        )
        if method == "zero":
            assert said == [name for name in intact if name != "square red dotted #10"]
            expect(page.locator("#answer .wrong")).to_have_count(1)
            expect(page.locator(".sentence")).to_contain_text("skips square red dotted #10")
    expect(page.frame_locator("iframe").locator("body")).to_contain_text("mean ablation of L1H2")
    expect(page.frame_locator("iframe").locator("canvas").first).to_be_visible()

    monkeypatch.chdir(tmp_path)
    expect(page.locator(".cm-content")).to_contain_text("'mean'")
    exec("\n".join(page.locator(".cm-line").all_text_contents()), {})
    assert ", ".join(said) in capsys.readouterr().out

    other.get_by_role("switch").nth(5).click()  # without L1H3, reverse often fails only to stop
    with interp.ablate(trained, "L1H3"):
        scores = interp.evaluate(trained, sample[1::6], "free")
    share = other.locator("#accuracy tbody tr:last-child td").nth(1)
    expect(share).to_have_text(f"{scores['exact'].mean():.0%}")
    other.get_by_role("switch").nth(5).click()
    other.get_by_label("Task").select_option("reverse")
    expect_line(other, "model", items_said(trained, EXAMPLE.replace("sort_shape", "reverse")))


def test_typing_a_mistake_a_step_and_the_smallest_failure(url, open_tab, trained):
    page, text = open_tab(url), "group_color: blue star solid, red circle empty, blue cross dotted"
    type_in(page, text)
    expect_line(page, "model", items_said(trained, text))
    type_in(page, "<img src=x> star solid")
    expect(page.locator(".mistake")).to_contain_text("Unknown word '<img'")
    expect(page.locator(".mistake")).to_contain_text("striped")
    expect_line(page, "model", items_said(trained, text))

    page.get_by_label("Task").select_option("reverse")
    expect_line(page, "model", items_said(trained, text.replace("group_color", "reverse")))
    expect(page.locator("input[type=text]")).to_have_value("<img src=x> star solid")
    page.locator("input[type=text]").fill("")
    page.keyboard.insert_text("blue star solid\nred circle empty\n")  # as a paste does
    page.keyboard.press("Enter")
    expect_line(page, "wanted", ["circle red empty #37", "star blue solid #12"])

    type_in(page, text)
    expect_line(page, "model", items_said(trained, text))
    click_token(page, 3)
    expect(page.locator(".sentence")).to_contain_text("which is right. Here position decides")
    _, cache = trained.run_with_cache(trained.suite.parse(text))
    pattern, lines = cache["pattern", 1][0, 0, 7], page.locator("#step [data-head=L1H0] line")
    drawn = {int(line.get_attribute("data-pos")): line for line in lines.all()}
    assert list(drawn) == (pattern >= 0.03).nonzero()[:, 0].tolist()
    for pos, line in drawn.items():
        width = float(line.get_attribute("stroke-width"))
        assert width == pytest.approx(0.5 + 7 * pattern[pos].item(), abs=0.01)

    page.get_by_role("button", name="Draw a random list").click()
    drawn = trained.suite.sample(1, 10, task="group_color").texts[0]
    expect_line(page, "input", drawn.partition(": ")[2].split(", "))
    expect(page.locator(".mistake")).to_have_count(0)

    page.get_by_role("button", name="Find the smallest failure").click()
    smallest = interp.find_failures(trained, task="group_color", climbs=60, shortest=5).texts[0]
    expect_line(page, "input", smallest.partition(": ")[2].split(", "))
    expect(page.locator("#answer .wrong").first).to_be_visible()
    expect(page.locator(".sentence")).not_to_contain_text("which is right")
    expect(page.get_by_text("searches under group_color")).to_be_visible()
    page.get_by_role("switch").nth(2).click()
    expect(page.get_by_text("searches under group_color")).to_have_count(0)

    page.get_by_label("Model", exact=True).select_option("six-task-exact")
    expect(page.get_by_role("switch")).to_have_count(10)
    expect_line(page, "model", items_said(interp.load("six-task-exact"), smallest))

    type_in(page, "reverse: blue star solid #1, red circle empty #2")
    expect_line(page, "wanted", ["circle red empty #2", "star blue solid #1"])
    page.get_by_label("Model", exact=True).select_option("sort")
    expect(page.get_by_text("This model lacks that task")).to_be_visible()
    expect_line(page, "input", ["star blue solid #1", "circle red empty #2"])


def test_a_suite_of_ones_own_gets_words_that_stay_text(open_tab, other_suite, tmp_path):
    model = interp.constructed_model(suite=other_suite)
    with serving("--model", str(interp.save(model, tmp_path / "<b>mine"))) as url:
        page = open_tab(url)
        type_in(page, "small </script>, very large =1+1")
        names = ["very large =1+1 #9", "small </script> #3"]
        expect_line(page, "model", names)
        page.get_by_text("Show the tables").click()
        expect(page.locator(".explanation")).to_contain_text("$cost$ <b>")
        expect(page.locator("#accuracy")).to_contain_text("=big <i>first")


def test_an_empty_answer_has_one_step_which_is_to_stop(url, open_tab):
    page = open_tab(url)
    page.get_by_label("Model", exact=True).select_option("six-select")
    expect(page.locator("#accuracy")).to_contain_text("one_of_each")
    type_in(page, "reds: blue star solid #3, green circle empty #9")
    expect(page.locator("#answer [data-line=wanted]")).to_contain_text("no item")
    expect(page.locator("#answer [data-line=model]")).to_contain_text("right")
    expect(page.locator(".sentence")).to_contain_text("writes <eos>, which is right")


def test_a_long_list_gets_its_answer_and_no_maps(url, open_tab):
    page = open_tab(url)
    page.get_by_label("Model", exact=True).select_option("six-task-250")
    expect(page.get_by_role("switch")).to_have_count(10)
    text = interp.load("six-task-250").suite.sample(1, 256, task="copy").texts[0]
    type_in(page, text)
    expect_line(page, "wanted", text.partition(": ")[2].split(", "))
    expect(page.get_by_text("drawn for lists of up to 50")).to_be_visible()
    expect(page.locator("iframe")).to_have_count(0)
    click_token(page, 200)
    expect(page.locator("#step [data-line=prompt]")).to_contain_text("…")


def test_a_function_task_needs_its_file_and_the_code_imports_it(open_tab, tmp_path):
    rule = tmp_path / "my_rule.py"
    rule.write_text(
        "import interp\n"
        "@interp.register_task\n"
        "def odd_ones_last(items):\n"
        "    return items['position'] % 2\n"
    )
    save = "interp.save(interp.Transformer(interp.Suite(tasks=['copy', odd_ones_last])), 'run')"
    subprocess.run([sys.executable, "-c", rule.read_text() + save], cwd=tmp_path, check=True)
    with pytest.raises(interp.InputError, match="--import"):
        explore.serve(str(tmp_path / "run"), None, False)

    with serving("--model", str(tmp_path / "run"), before=["--import", str(rule)]) as url:
        page = open_tab(url)
        page.get_by_label("Task").select_option("odd_ones_last")
        expect(page.locator(".cm-content")).to_contain_text("odd_ones_last")
        code = "\n".join(page.locator(".cm-line").all_text_contents())
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(explore, "find_spec", lambda name: None)
    with pytest.raises(interp.InputError, match=r"pip install '.\[explore\]'"):
        explore.serve("six-task", None, False)
