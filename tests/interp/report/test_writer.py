import os
import sys
import time

import numpy as np
import pandas as pd
import pytest

import interp
from interp import InputError
from interp.files import claim
from interp.model.hook_points import is_hooked


@interp.experiment
def vandal(model, seed):
    """Leaves its hooks on."""
    model.add_hook("hook_embed", lambda activation, hook: activation * 0)
    return pd.DataFrame({"seed": [seed]})


@interp.experiment
def inspector(model):
    return {"state": pd.Series({"hooked": is_hooked(model)}), "note": "Some text."}


@interp.experiment
def broken(model):
    raise ZeroDivisionError


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("?*.*"))


def test_each_experiment_gets_the_seed_and_a_clean_model(model, tmp_path):
    page = interp.write_report([vandal, inspector], model, tmp_path, seed=7)
    assert (tmp_path / "vandal/vandal.csv").read_text().split() == ["seed", "7"]
    assert "hooked,False" in (tmp_path / "inspector/state.csv").read_text()
    assert "Leaves its hooks on" in page.read_text()
    assert not is_hooked(model)


@pytest.mark.slow
def test_other_processes_write_the_same_files(model, tmp_path):
    @interp.experiment
    def weights(model, seed):
        return {"sum": pd.Series([model.W_U.sum().item() + seed]), "pid": pd.Series([os.getpid()])}

    written = []
    for processes in (1, 2):
        out = tmp_path / str(processes)
        interp.write_report([vandal, weights, inspector], model, out, seed=3, processes=processes)
        written.append({name: (out / name).read_text() for name in files(out)})
    differing = {name for name, text in written[0].items() if written[1][name] != text}
    assert differing == {"weights/pid.csv", "index.html", "report.json"}

    def refusing():
        raise InputError("Not this.")

    with pytest.raises(InputError, match="Not this"):
        interp.write_report([inspector, interp.experiment(refusing)], model, out, processes=2)


def test_a_new_report_replaces_only_the_old_ones_files(model, tmp_path):
    interp.write_report(vandal, model, tmp_path)
    (tmp_path / "vandal/mine.csv").write_text("mine")
    with pytest.raises(ZeroDivisionError):
        interp.write_report([inspector, broken], model, tmp_path)
    assert "It did not run broken" in (tmp_path / "index.html").read_text()
    assert "vandal/vandal.csv" in files(tmp_path)
    with claim(tmp_path), pytest.raises(InputError, match="Another process"):
        interp.write_report(inspector, model, tmp_path)

    interp.write_report(inspector, model, tmp_path)
    assert files(tmp_path) == [
        "index.html",
        "inspector/state.csv",
        "report.json",
        "vandal/mine.csv",
        "vandal/vandal.csv",
    ]
    with pytest.raises(InputError, match="not a report"):
        interp.write_report(vandal, model, tmp_path / "vandal")


def test_a_number_is_a_result(model, tmp_path):
    @interp.experiment
    def size(model):
        return {"width": model.cfg.d_model}

    interp.write_report(size, model, tmp_path)
    assert pd.read_csv(tmp_path / "size/width.csv").to_dict("list") == {"width": [24]}


def test_mistakes_are_named(model, tmp_path):
    with pytest.raises(InputError, match="named model, runs or seed"):
        interp.experiment(lambda net: None)
    with pytest.raises(InputError, match="returned a list"):
        interp.write_report(interp.experiment(lambda model: [1]), model, tmp_path)
    (path := tmp_path / "empty.py").write_text("x = 1")
    with pytest.raises(InputError, match="defines no experiment"):
        interp.find_experiments(path)


@pytest.mark.parametrize(
    ("a", "b", "verdict", "basis"),
    [
        ([1, 1], [1, 1], "holds", "fast: 2 of 2 seeds"),
        ([1, 0], [1, 1], "holds in some seeds", "fast: 1 of 2 seeds"),
        ([1, 0], [0, 1], "does not hold", "fast: 0 of 2 seeds"),
        ([1, 1], [1, np.nan], "holds", "fast: 2 of 2 seeds, in part"),
        ([1, 1], [np.nan] * 2, "holds in part", "fast: 2 of 2 seeds, in part"),
        ([0, np.nan], [np.nan, np.nan], "does not hold", "fast: 0 of 1 seeds, in part"),
        ([np.nan] * 2, [np.nan] * 2, "not run", ""),
    ],
)
def test_a_verdict_follows_from_the_seeds(a, b, verdict, basis):
    claim = interp.Claim(1, "So.", ["a > 0.5", "(b > 0.5) & (b < 2)"], "", "")
    judged = claim.judge(pd.DataFrame({"recipe": "fast", "seed": [0, 1], "a": a, "b": b}))
    assert (judged.verdict, judged.basis) == (verdict, basis)


def test_a_section_opens_with_its_finding_and_folds_a_dict_away(open_page, tmp_path):
    @interp.experiment
    def article(full):
        """A title

        The method.
        """
        table = pd.DataFrame({"task": ["copy"], "metric": "exact", "mean": 1, "low": 1, "high": 1})
        return {
            "Fig 1\nIts caption.": interp.plot_summary(table),
            "More": {"raw": pd.DataFrame({"full": [full]})},
            "source": "From a record.",
            "finding": "It is so.",
        }

    page = open_page(interp.write_report(article, None, tmp_path, full=True))
    shown = [line for line in page.inner_text("section").splitlines() if line]
    assert shown == [
        "A title",
        "It is so.",
        "The method.",
        "Fig 1. Its caption. (PNG, PDF)",
        "More",
        "From a record.",
    ]
    assert (tmp_path / "article/raw.csv").read_text().split() == ["full", "True"]
    assert (tmp_path / "article/fig-1.pdf").read_bytes().startswith(b"%PDF")


def test_an_argument_named_full_keeps_a_default_of_its_own():
    assert interp.experiment(lambda full=7: {"full": full}).run(None, None, 0) == {"full": 7}


@pytest.mark.slow
def test_a_worker_that_keeps_memory_is_not_restarted(tmp_path, recwarn):
    def hoarder(name):
        def hoard():
            sys.__dict__.setdefault("hoard", []).append(np.ones(50_000_000))
            time.sleep(1.1)  # workers are checked once a second
            return os.getpid()

        hoard.__name__ = name
        return interp.experiment(hoard)

    interp.write_report([hoarder(name) for name in "abcdef"], None, tmp_path, processes=2)
    pids = [int(path.read_text().split()[1]) for path in tmp_path.rglob("*.csv")]
    assert len(pids) == 6 and len(set(pids) - {os.getpid()}) in (1, 2)
    assert not [warning for warning in recwarn if "worker stopped" in str(warning.message)]
