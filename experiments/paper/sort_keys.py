import numpy as np
import pandas as pd

import interp
from experiments.paper import claims
from experiments.paper.seeds import SEED, figure, judge, not_run, over_seeds, pick, section

_METRICS = ["item_accuracy", "label_accuracy"]
_LEVEL = 0.95


@section
def sort_keys(runs: interp.Runs) -> dict:
    """What is learned best and first (Fig 6A)

    The six-task model's teacher-forced accuracy on longer sequences, and the step at which its
    learning curve first reaches 95% (the last step, if it never does). Read from the recorded runs;
    bars are standard errors over seeds.
    """
    curves = pick(runs.curves, name="six-task", lengths="longer")
    if curves.empty:
        return not_run(claims.SORT_KEYS_COME_FIRST)
    final = pick(runs.metrics, name="six-task", lengths="longer", mode="teacher")
    final = final[final["task"] != "all"]
    by_curve = curves.set_index("step").groupby([*SEED, "task"], sort=False)
    steps = by_curve[_METRICS].agg(_first_reaching).reset_index()

    def label_lead(table: pd.DataFrame, in_sorts: bool) -> pd.Series:
        means = (
            table[table["task"].str.startswith("sort") == in_sorts].groupby(SEED)[_METRICS].mean()
        )
        return means["label_accuracy"] - means["item_accuracy"]

    columns = {
        "label_lead": label_lead(final, in_sorts=False),
        "item_lead": -label_lead(final, in_sorts=True),
        "label_sooner": -label_lead(steps, in_sorts=False),
        "item_sooner": label_lead(steps, in_sorts=True),
    }
    tables = {"accuracy": final, "steps to 95%": steps}
    summary = pd.concat(
        over_seeds(table, ["task"], _METRICS).rename(columns={"metric": "of"}).assign(metric=name)
        for name, table in tables.items()
    )
    return {
        **figure("Fig 6A", summary, "task", "of", panel=["recipe", "metric"]),
        **judge(claims.SORT_KEYS_COME_FIRST, columns, needs="label_lead"),
    }


def _first_reaching(curve: pd.Series) -> float:
    """Interpolated between the two evaluations around it."""
    (reached,) = np.nonzero(curve.to_numpy() >= _LEVEL)
    if len(reached) == 0:
        return curve.index[-1]
    around = curve.iloc[max(reached[0] - 1, 0) : reached[0] + 1]
    return float(np.interp(_LEVEL, around, around.index))
