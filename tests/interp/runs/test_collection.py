import shutil
from pathlib import Path

import pytest
from small_runs import tiny, train

import interp
import training
from interp import InputError

FIXTURES = Path(__file__).parents[2] / "fixtures"


def copy_run(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.mark.parametrize("table", ["curves", "scores"])
@pytest.mark.parametrize(
    "damage",
    [lambda text: "".join(text.splitlines(True)[:5]), lambda text: text.replace("0.", "1.", 1)],
)
def test_a_cut_or_edited_table_is_refused(tmp_path, table, damage):
    path = copy_run("format-2", tmp_path) / f"{table}.csv"
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match="cut short, edited"):
        getattr(interp.Runs(tmp_path), table)


def test_other_line_ends_do_no_harm(tmp_path):
    folder = copy_run("format-2", tmp_path)
    for name in ("scores.csv", "run.json"):
        (folder / name).write_text((folder / name).read_text(), newline="\r\n")
    assert interp.Runs(folder).scores.equals(interp.Runs(FIXTURES / "format-2").scores)


def test_a_format_1_table_from_a_spreadsheet_is_refused(tmp_path):
    path = copy_run("format-1", tmp_path) / "scores.csv"
    assert len(interp.Runs(tmp_path).scores) == len(path.read_text().splitlines()) - 1
    path.write_text(path.read_text().replace(",", ";"))
    with pytest.raises(InputError, match="has no column 'lengths'"):
        _ = interp.Runs(tmp_path).scores


@pytest.mark.slow
def test_hooked_and_frozen_runs_are_not_pooled_with_plain_ones(tmp_path):
    config = tiny(steps=1)
    ablated, frozen = (interp.Transformer(*config.built) for _ in range(2))
    train(config, seed=1, out=tmp_path / "a/plain")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with interp.ablate(ablated, "L0H0"):
        train(config, model=ablated, out=tmp_path / "a" / config.run_name)
    frozen.W_U.requires_grad_(False)
    train(config, model=frozen, out=tmp_path / "b" / config.run_name)
    for folder, change in {"a": "zero ablation of L0H0", "b": "frozen unembed.W_U"}.items():
        with pytest.raises(InputError, match=change):
            interp.Runs(tmp_path / folder)
        assert change in training.sweep(config, [0], tmp_path / folder, progress=False)["error"][0]


def test_runs_behind_links_and_inside_other_runs_are_read_once(tmp_path):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "disk/run")
    shutil.copytree(FIXTURES / "format-2-variants", tmp_path / "disk/run/tuned")
    (tmp_path / "runs").mkdir()
    for name, target in [("linked", "disk"), ("again", "disk/run"), ("loop", "runs")]:
        (tmp_path / "runs" / name).symlink_to(tmp_path / target)
    assert len(interp.Runs(tmp_path / "runs").table) == 2
    (tmp_path / "runs/unmounted").symlink_to(tmp_path / "nothing")
    with pytest.raises(InputError, match="link to nothing"):
        interp.Runs(tmp_path / "runs")
