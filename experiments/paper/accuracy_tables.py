"""Tables S2 and S3, with our figures beside the paper's."""

from importlib import resources

import pandas as pd

import interp
from experiments.paper.sections import NOT_RUN, RECORDED, notices
from experiments.paper.study import Study, studies
from experiments.presenting import MISSING, mean_and_deviation, pick
from training.presets import PRESETS, TABLE_S2, TABLE_S3

_THE_PAPER = "Li and McClelland"
_PAPERS_SEEDS = 4
_POSITIONS = {"sinusoidal": ", sinusoidal positions", "learnable": ", learned positions"}


@interp.experiment
def tables(runs: interp.Runs) -> dict:
    """Every model's accuracy

    Teacher-forced accuracy on lengths 26 to 50, in percent: the mean and standard deviation over
    four seeds, or over as many as the brackets say. [1,4] gives the heads in each layer. A dash has
    not been run.
    """
    with resources.files(__package__).joinpath("reported.csv").open(encoding="utf-8") as file:
        reported = pd.read_csv(file, comment="#")
    recipes = studies(runs)
    six_tasks = pick(reported, name=list(TABLE_S3))
    by_task = {
        f"Table S3, {task}": _beside(lines, recipes)
        for task, lines in six_tasks.groupby("task", sort=False)
    }
    overall = by_task.pop("Table S3, all")
    return {
        "finding": _finding(overall),
        **notices(recipes),
        "Table S2\nModels that learn one task.": _beside(
            pick(reported, name=list(TABLE_S2)), recipes
        ),
        "Table S3\nModels that learn six tasks, over all of them.": overall,
        "Table S3, task by task": by_task,
        "The runs": {"the runs": runs.table},
        "source": RECORDED,
    }


def _beside(reported: pd.DataFrame, recipes: list[Study]) -> pd.DataFrame:
    lines = []
    for name, task, measure, mean, deviation in reported.itertuples(index=False):
        line = {"Model": _model(name, task), "Score": measure}
        line[_THE_PAPER] = f"{mean:.2f} ± {deviation:.2f}"
        for study in recipes:
            final = pick(study.metrics, name=name, task=task, lengths="longer", mode="teacher")
            line[f"Ours, {study.title} recipe"] = _cell(final[f"{measure}_accuracy"])
        lines.append(line)
    table = pd.DataFrame(lines)
    return table.loc[:, (table != MISSING).any()]


def _model(name: str, task: str) -> str:
    architecture = PRESETS[name]["architecture"]
    heads = f"[{','.join(map(str, architecture['heads']))}]"
    if name in TABLE_S3:
        return heads
    return f"{task} {heads}{_POSITIONS.get(architecture['encoding'], '')}"


def _cell(by_seed: pd.Series) -> str:
    if by_seed.empty:
        return MISSING
    count = "" if len(by_seed) == _PAPERS_SEEDS else f" ({len(by_seed)})"
    return mean_and_deviation(by_seed) + count


def _finding(overall: pd.DataFrame) -> str:
    best = pick(overall, Model="[1,4]").set_index("Score").drop(columns="Model")
    ours = [
        column for column in best.drop(columns=_THE_PAPER) if best.at["item", column] != MISSING
    ]
    if not ours:
        return NOT_RUN
    return (
        f"The six-task [1,4] model gets {best.at['item', ours[0]]} percent of item features right "
        f"under the {ours[0].removeprefix('Ours, ')}, where the paper has "
        f"{best.at['item', _THE_PAPER]}."
    )
