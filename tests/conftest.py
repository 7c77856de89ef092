import random
import shutil

import numpy as np
import pytest
import torch

import interp
from interp.model.hook_points import is_hooked
from interp.model.running.routes import Route
from training.presets import SELECTING_TASKS
from training.resuming import random_state, set_random_state


def random_model(suite=None, seed=0, **architecture):
    """Small, with every weight moved off its start, so that no norm or bias is trivial."""
    sizes = {"heads": (1, 4), "d_model": 24, "d_mlp": 8} | architecture
    model = interp.Transformer(suite, interp.Architecture(**sizes), seed)
    rng = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn(weight.shape, generator=rng)
    return model.eval()


@pytest.fixture
def make_model():
    return random_model


@pytest.fixture
def model():
    return random_model()


@pytest.fixture
def batch(model):
    return model.suite.sample(4, length=(3, 9), seed=1)


@pytest.fixture(scope="session")
def loaded_once():
    return interp.load("six-task")


@pytest.fixture
def trained(loaded_once):
    yield loaded_once
    assert not is_hooked(loaded_once)


@pytest.fixture
def other_suite():
    """Nothing like the paper's: two uneven features, with awkward names."""
    features = [
        interp.Feature(name="size", values=["small", "very large"]),
        interp.Feature(name="$cost$ <b>", values=["=1+1", "</script>", "é", "_d", "e", "f", "g"]),
    ]
    tasks = [interp.Task(name="=big <i>first", keys=["-size"]), "reverse"]
    return interp.Suite(features=features, tasks=tasks, n_labels=12)


@pytest.fixture
def selecting():
    """An untrained model of `six-select`'s tasks."""
    return random_model(interp.Suite(tasks=SELECTING_TASKS), heads=(2, 4))


@pytest.fixture
def small_chunks(monkeypatch):
    """Cut every batch into chunks of a row or two."""
    original = Route.chunks

    def chunks(route, sizes, _, *lengths):
        return original(route, sizes, 40, *lengths)

    monkeypatch.setattr(Route, "chunks", chunks)


@pytest.fixture(autouse=True)
def global_state_is_left_alone():
    def state():
        legacy = np.random.get_state()  # noqa: NPY002
        seeds = (torch.get_rng_state().numpy().tobytes(), legacy[1].tobytes(), legacy[2])
        return (*seeds, random.getstate(), torch.get_num_threads(), torch.is_grad_enabled())

    before = state()
    yield
    assert [a == b for a, b in zip(before, state(), strict=True)] == [True] * len(before)


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser):
    """Opens a file offline. The test fails if the page logs an error or leaves `folder`."""
    context, problems = browser.new_context(offline=True), []
    # circuitsvis paints its tokens, so they are not in the page's text.
    context.add_init_script("""
        const canvas = CanvasRenderingContext2D.prototype, fillText = canvas.fillText;
        window.painted = "";
        canvas.fillText = function (...args) { painted += args[0]; fillText.apply(this, args) };
    """)

    def open_(path, folder=None):
        page, own = context.new_page(), ((folder or path).as_uri(), "data:")
        page.on("request", lambda r: r.url.startswith(own) or problems.append(r.url))
        page.on("console", lambda m: m.type == "error" and problems.append(m.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.goto(path.as_uri())
        return page

    yield open_
    context.close()
    assert problems == []


@pytest.fixture
def global_draws(global_state_is_left_alone):
    """For a test whose own code seeds the global generators, or draws from them."""
    before = random_state()
    yield
    set_random_state(before)
