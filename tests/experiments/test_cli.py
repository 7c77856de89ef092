import json
import subprocess
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

import interp
from experiments import cli, measurements

TINY = """\
test_rows = 12
decoded_rows = 12
architecture = { d_model = 8, d_mlp = 4 }
recipe = { steps = 3, batch_size = 6, lengths = [2, 3], validation_rows = 6 }
"""


@pytest.fixture
def sortlens(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and returns its stdout, or its stderr if it must fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["sortlens", *args])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        out, err = capsys.readouterr()
        assert (stopped.value.code or 0) == status, err
        assert status != 2 or out == ""
        return err if status == 2 else out

    return run


def test_help_does_not_import_torch():
    script = "from experiments.cli import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", script, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in result.stdout
    assert "typer" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    "command", [each.callback.__name__ for each in cli.app.registered_commands]
)
def test_each_command_has_an_example(sortlens, command):
    assert f"  sortlens {command} " in sortlens(command, "--help").split("Example:")[1]


def test_train_then_evaluate(sortlens, tmp_path):
    (tmp_path / "my run.toml").write_text(TINY)
    trained = json.loads(sortlens("train", "--config", "my run.toml", "--seed", "2", "--json"))
    assert trained["folder"] == "runs/my-run-fast-2"
    assert "The model is in" in sortlens("train", "--resume", "--out", trained["folder"])

    lines = pd.DataFrame(
        json.loads(sortlens("evaluate", trained["folder"], "--sequences", "9", "--json"))
    )
    model = interp.load(trained["folder"])
    scores = interp.evaluate(model, model.suite.sample(9, (4, 6), even_lengths=True))
    overall = lines.query("task == 'all' and metric == 'item_accuracy'")
    assert overall["mean"].item() == pytest.approx(scores["item_accuracy"].mean())


@pytest.mark.parametrize("by", ["task", "length", "step"])
def test_evaluate_prints_a_table(sortlens, by):
    header, *lines = sortlens(
        "evaluate", "sort", "--by", by, "--length", "6-7", "--sequences", "4"
    ).splitlines()
    assert header.split()[:4] == ["lengths", "mode", by, "item_accuracy"]
    assert len(lines) == {"task": 2, "length": 2, "step": 7}[by]

    model = interp.load("sort")
    score = interp.evaluate_tokens if by == "step" else interp.evaluate
    scores = score(model, model.suite.sample(4, (6, 7), even_lengths=True))
    expected = scores.groupby(by)["item_accuracy"].mean().rename(str).to_dict()
    printed = {line.split()[2]: float(line.split()[3]) for line in lines}
    printed.pop("all", None)
    assert printed == pytest.approx(expected, abs=1e-4)
    assert min(expected.values()) < 1


def test_predict_reads_any_case_spacing_and_word_order(sortlens):
    typed = "  SOLID red circle,blue  Square dotted , star green empty,"
    answer = pd.DataFrame(json.loads(sortlens("predict", typed, "--task", "reverse", "--json")))
    assert answer["true"].str.split(" #").str[0].tolist() == [
        *("<reverse>", "star green empty", "square blue dotted", "circle red solid", "<eos>")
    ]
    verdicts = [line for line in sortlens("predict", typed).splitlines() if ": " in line]
    assert verdicts == [f"{task}: right" for task in interp.Suite().task_names]


def test_predict_marks_the_tokens_that_are_wrong(sortlens):
    model = interp.constructed_model()
    color = model.suite.vocab.fields["color"]
    model.b_U.data[color.start + 1] += 1e4  # it now calls everything red
    interp.save(model, "all-red")
    typed = "red circle solid, blue square dotted, red star empty"
    answer = sortlens("predict", typed, "--model", "all-red", "--task", "copy", "--json")
    assert [line["right"] for line in json.loads(answer)][1:4] == [True, False, True]
    lines = sortlens("predict", typed, "--model", "all-red", "--task", "copy").splitlines()
    assert lines[0] == "copy: wrong"
    assert [line.endswith("wrong") for line in lines[3:6]] == [False, True, False]


def test_models_lists_what_loads_and_what_trains(sortlens):
    assert "six-task" in [line["name"] for line in json.loads(sortlens("models", "--json"))]
    assert "sort-learnable" in sortlens("models", "--presets")


def test_run_takes_a_users_file_with_its_neighbours(sortlens, tmp_path):
    (folder := tmp_path / "é dir").mkdir()
    (folder / "my_lengths.py").write_text("LENGTH = 6")
    (folder / "mine.py").write_text(
        "import interp, my_lengths\n"
        "@interp.experiment\n"
        "def scores(model):\n"
        "    return interp.evaluate(model, model.suite.sample(3, my_lengths.LENGTH))\n"
    )
    assert (
        sortlens("run", "é dir/mine.py", "--model", "sort").strip()
        == "reports/mine-sort/index.html"
    )
    assert pd.read_csv("reports/mine-sort/scores/scores.csv")["length"].tolist() == [6] * 3


def test_import_registers_a_task_for_any_command(sortlens, tmp_path, make_model):
    (tmp_path / "rules.py").write_text(
        "import interp\n@interp.register_task\ndef imported(items): return -items['position']\n"
    )
    interp.save(make_model(interp.Suite(tasks=[interp.Task(name="imported", keys=None)])), "mine")
    command = ["predict", "red circle solid, blue star empty", "--model", "mine", "--json"]
    assert "--import FILE" in sortlens(*command, status=2)
    assert json.loads(sortlens("--import", "rules.py", *command))[1]["true"].startswith("star")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["evaluate", "six_task"], "Did you mean 'six-task'?"),
        (["evaluate", "--model", "six_task"], "Did you mean 'six-task'?"),
        (["evaluate"], "Name one model"),
        (["evaluate", "sort", "--task", "copy"], "Choose from: sort_shape"),
        (["evaluate", "sort", "--mode", "rolout"], "Did you mean 'rollout'?"),
        (["evaluate", "sort", "--length", "51"], "at most 50"),
        (["evaluate", "sort", "--length", "9-3"], "Write it as 3-9"),
        (["evaluate", "sort", "--sequences", "0"], "at least 1"),
        (["evaluate", "sort", "--sequences", "10000000000"], "the limit is"),
        (["evaluate", "sort", "--sequences", "many"], "Invalid value for '--sequences'"),
        (["predict", "red circle solid, solid circle red"], "appears twice"),
        (["predict", "red cirle solid"], "Did you mean 'circle'?"),
        (["predict", "red circle"], "has no texture"),
        (["train", "--preset", "srot"], "Did you mean 'sort'?"),
        (["train", "--config", "none.toml"], "Cannot read none.toml"),
        (["train", "--device", "gpu"], "Use 'cpu'"),
        (["train", "--resume", "--out", "nothing"], "no run to resume"),
        (["sweep"], "at least one preset"),
        (["sweep", "--preset", "sort", "--seeds", "a"], "--seeds takes"),
        (["report", "--only", "table"], "Did you mean 'tables'?"),
        (["report", "--runs", "nothing"], "holds no finished run"),
        (["run", "none.py"], "not a Python file"),
        (["trian"], "No such command"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_code_2(sortlens, tmp_path, args, message):
    (line,) = sortlens(*args, status=2).splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_held_out_split_is_printed_and_the_model_fine_tuned(sortlens, tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY + "suite.held_out = ['copy: red']")
    assert "2-3 held out" in sortlens("train", "--config", "tiny.toml", "--snapshot-every", "log")
    lines = json.loads(sortlens("evaluate", "runs/tiny-fast-0", "--held-out", "--json"))
    assert {(line["lengths"], line["task"]) for line in lines} == {("2-3", "all"), ("2-3", "copy")}
    assert "held_out_item_accuracy" in {line["metric"] for line in lines}

    (tmp_path / "more.toml").write_text(TINY.replace("architecture", "# architecture"))
    sortlens("train", "--config", "more.toml", "--start-from", "runs/tiny-fast-0")
    assert interp.Runs("runs").table["start_from"].tolist() == ["runs/tiny-fast-0", "none"]
    assert "3 heads" in sortlens("sweep", "--preset", "sort", "--grid", "heads=[3]", status=2)


def test_measure_makes_the_measurement_that_is_named(monkeypatch, tmp_path):
    def trains(size, folder):
        return pd.DataFrame({"size": [size], "folder": folder.name})

    made = measurements.Measurement("forming", trains, lambda: {"a": {"size": 1}, "b": {"size": 2}})
    monkeypatch.setattr(measurements, "FOLDER", tmp_path)
    monkeypatch.setitem(measurements.MEASUREMENTS, "forming", made)
    CliRunner().invoke(cli.app, ["measure", "forming", "--out", "mine", "--only", "b"])
    assert made.table().to_dict("index") == {"b": {"size": 2, "folder": "mine"}}
    mistyped = CliRunner().invoke(cli.app, ["measure", "formin"])
    assert "Did you mean 'forming'" in str(mistyped.exception)


def test_failures_prints_lists_that_predict_gets_wrong(sortlens, tmp_path):
    options = ("--ablate", "L1H2", "--task", "sort_shape")
    lines = sortlens(
        "failures", "six-task", "--climbs", "4", "--rounds", "15", *options
    ).splitlines()
    assert lines and all(line.startswith("sort_shape: ") for line in lines)
    shown = sortlens("predict", lines[0], *options, "--view", "heads.html")
    assert shown.startswith("sort_shape: wrong")
    assert "(wanted" in (tmp_path / "heads.html").read_text(encoding="utf-8")
    assert "Choose it with --task" in sortlens("predict", "red star solid", "--view", "x", status=2)
