"""Our own methods, scored on the testbed."""

import pandas as pd

import interp
from experiments.measurements import Arguments, measurement
from experiments.presenting import pick, plain, plain_means
from interp.testbed import cases, scoring
from interp.testbed.methods import METHODS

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


def _subjects() -> dict[str, Arguments]:
    return {
        f"{track} of {case}": {"case": case, "track": track, "methods": list(methods)}
        for track, methods in METHODS.items()
        for case in cases.NAMES
    }


def _model_and_sizes(arguments: Arguments) -> Arguments:
    sizes = {"rows": scoring.ROWS[arguments["track"]], "length": cases.LENGTH}
    if arguments["case"] not in cases.TRAINED:
        return sizes
    run, tasks = cases.TRAINED[arguments["case"]]
    return sizes | {"model": interp.load(run), "tasks": tasks}


@measurement("testbed", _subjects, depends_on=_model_and_sizes)
def method_scores(case: str, track: str, methods: list[str], seed: int = 0) -> pd.DataFrame:
    tables = [interp.score_method(name, track, cases=case, seed=seed) for name in methods]
    return pd.concat(tables, ignore_index=True)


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
    scores = method_scores.table().reset_index(drop=True).fillna({"fooled_by": ""})
    scores["method"] = scores["method"].replace(_WORDS)
    scores["models"] = scores["case"].str.extract(r"(\w+)")[0]
    parts, features = (by_method(pick(scores, track=track)) for track in METHODS)
    best, means = parts["AUROC"].idxmax(), features["AUROC"].map(plain)
    summary = plain_means(pick(scores, track="parts"), ["method", "models"], ["auroc"])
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
        "The data": {"By case and task": scores},
        "source": method_scores.source,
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
