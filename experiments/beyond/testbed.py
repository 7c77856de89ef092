"""Our own methods, scored on the testbed."""

from pathlib import Path

import pandas as pd

import interp
from experiments.presenting import pick, plain, plain_means
from experiments.records import record_file
from interp.files import write_csv
from interp.testbed.methods import METHODS

RECORD = record_file("testbed")
_WORDS = {
    "zero": "zero ablation",
    "mean": "mean ablation",
    "resample": "resample ablation",
    "exact": "exact patching",
    "gradient": "gradient patching",
    "integrated": "integrated patching",
    "logit_attribution": "logit attribution",
    "attention": "attention scores",
    "probe": "probe accuracy",
    "random": "a random ranking",
}


def write_record(_: Path) -> None:
    tables = [interp.score_method(name, track) for track in METHODS for name in METHODS[track]]
    write_csv(RECORD, pd.concat(tables, ignore_index=True))


@interp.experiment
def testbed() -> dict:
    """Our methods against a known answer

    The testbed has two models whose weights are written down, and two that are trained. Each has
    traps grafted on, which leave its logits as they were: twins, either of which is enough; two
    loud heads that cancel; a head with the right attention, which nothing reads; and features
    that are written clearly and never read. A method scores each part, or each feature. Its AUROC
    is the chance that it ranks something used above something unused.

    In the trained models, the truth about their own parts is what three ablations agree on, which
    favours ablation there. The traps' roles are known by construction.
    """
    record = pd.read_csv(RECORD, keep_default_na=False)
    record["method"] = record["method"].replace(_WORDS)
    record["models"] = record["case"].str.extract(r"(\w+)")[0]
    parts, features = (by_method(pick(record, track=track)) for track in METHODS)
    best, means = parts["AUROC"].idxmax(), features["AUROC"].map(plain)
    summary = plain_means(pick(record, track="parts"), ["method", "models"], ["auroc"])
    caption = "The mean AUROC, and the lines of a case and a task on which each trap fooled it."
    return {
        "finding": f"The best of our methods at telling used parts from unused is {best}, with an "
        f"AUROC of {plain(parts['AUROC'][best])} where 1 is perfect; for features, erasure reaches "
        f"{means['erasure']} and probe accuracy {means['probe accuracy']}.",
        "Used against unused parts\nThe mean AUROC over cases and tasks.": interp.plot_summary(
            summary, "method", "models", xlabel="", ylabel="AUROC", size=(7, 3)
        ),
        f"Parts\n{caption}": parts.map(_in_words),
        f"Features\n{caption}": features.map(_in_words),
        "The data": {"By case and task": record},
        "source": "This is read from a record, which sortlens measure testbed writes.",
    }


def _in_words(cell: float | str) -> str:
    return cell if isinstance(cell, str) else plain(cell)


def by_method(lines: pd.DataFrame) -> pd.DataFrame:
    methods = lines["method"]
    table = lines.pivot_table("auroc", "method", "models", sort=False).rename_axis(columns=None)
    table.insert(0, "AUROC", lines.groupby(methods)["auroc"].mean())
    traps = lines["fooled_by"].str.get_dummies(", ").drop(columns="", errors="ignore")
    fooled = traps.groupby(methods).sum().astype(str)
    return table.join(fooled.add(" of " + methods.value_counts().astype(str), axis=0))
