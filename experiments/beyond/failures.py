"""The smallest lists that an almost exact model gets wrong, and what training on them does."""

import pandas as pd

import interp
from experiments.beyond import stress
from experiments.beyond.models import first_seeds
from experiments.findings import Number, draw_numbers
from experiments.paper.sections import NOT_RUN
from experiments.presenting import percent, pick, tenths, wrong_steps
from interp.views.pages.lists import ListsView, answer_lines

_PICTURES = 6
_MISTAKES, _ORDINARY = "a failure's first wrong item", "every step of random 8-item lists"


@interp.experiment
def smallest_failures(runs: interp.Runs, seed: int) -> dict:
    """The smallest lists that a model gets wrong

    Random lists hide most of a model's faults. interp.find_failures changes a list for as long as
    the right answer's margin falls, and then drops every item that the mistake does not need.
    six-task-robust is six-task-exact, trained further on all that such searches found. The table
    judges both with another search, whose moves and goal training never met.
    """
    if not (models := first_seeds(runs, "six-task-exact")):
        return {"finding": NOT_RUN}
    model = next(iter(models.values()))
    found = interp.find_failures(model, seed=seed, progress=False)
    if not found:
        return {"finding": f"None of {found.climbs} climbs broke six-task-exact."}

    smallest = found[:_PICTURES]
    generated, tasks = model.generate(smallest), smallest.rows["task"]
    pictures = [(task, answer_lines(smallest[row], generated[row])) for row, task in tasks.items()]
    traits = shared_traits(model, found, model.suite.sample(200, stress.LENGTH, seed=seed))
    ours, usual = traits.loc[_MISTAKES], traits.loc[_ORDINARY]
    counts = stress.stored_for(runs)
    broken = _second_search(counts)
    tries = f"six-task-exact, find_failures: {found.broken} of {found.climbs}"
    numbers = [Number(tries, found.broken / found.climbs, tenths)]
    numbers += [Number(f"{name}, second search", share, tenths) for name, share in broken.items()]
    return {
        "finding": f"A search breaks six-task-exact in {found.broken} of {found.climbs} tries, on "
        f"lists as short as {found.lengths[0]} items{_after_mending(broken)}.",
        "Searches that end in a wrong answer": draw_numbers(numbers),
        "The smallest failures": ListsView(model.suite, pictures),
        "in common": f"Those are the smallest of {len(found)} failures. Of the {ours['count']:.0f} "
        "that have a wrong item, the labels decide the first such step in "
        f"{percent(ours['labels decide'])}, against "
        f"{percent(usual['labels decide'])} of ordinary steps. At such a mistake the wanted item "
        f"is a median of {ours['median gap']:.0f} labels away, against {usual['median gap']:.0f}, "
        f"and in {percent(ours['has a neighbour'])} another item has the label next to its own, "
        f"against {percent(usual['has a neighbour'])}.",
        "Wrong answers, by the kind of list": _counts(counts),
        "The data": {"What failures have in common": traits, "By task": counts},
        "source": "The search was run for this report. The table of wrong answers is read from a "
        "file, which sortlens measure stress writes.",
    }


def shared_traits(
    model: interp.Transformer, found: interp.Batch, ordinary: interp.Batch
) -> pd.DataFrame:
    """How often the labels decide a step, and where they do, how the wanted label lies."""
    is_wrong = wrong_steps(interp.evaluate_tokens(model, found))
    steps = {_MISTAKES: _steps(found)[is_wrong].groupby("row").head(1), _ORDINARY: _steps(ordinary)}
    lines = {}
    for name, table in steps.items():
        by_label = pick(table, decided_by="position")
        lines[name] = {
            "count": len(table),
            "labels decide": len(by_label) / len(table),
            "median gap": by_label["gap"].astype(float).median(),
            "has a neighbour": by_label["has_neighbour"].mean(),
        }
    return pd.DataFrame.from_dict(lines, orient="index").rename_axis("steps")


def _steps(batch: interp.Batch) -> pd.DataFrame:
    wanted = batch.meta.query("role == 'output'")
    taken = set(zip(wanted["row"], wanted["label"], strict=True))
    has_neighbour = [
        (row, label - 1) in taken or (row, label + 1) in taken
        for row, label in zip(wanted["row"], wanted["label"], strict=True)
    ]
    return batch.deciding_keys().assign(has_neighbour=has_neighbour)


def _second_search(counts: pd.DataFrame) -> pd.Series:
    searched = pick(counts, kind=stress.SEARCHED).groupby("model")[["wrong", "lists"]].sum()
    return (searched["wrong"] / searched["lists"]).reindex(stress.CLOSE_TO_EXACT)


def _after_mending(shares: pd.Series) -> str:
    if shares.isna().any():
        return ""
    before, after = map(tenths, shares)
    return f", and training on them cuts a second search's successes from {before} to {after}"


def _counts(counts: pd.DataFrame) -> pd.DataFrame:
    both = pick(counts, model=list(stress.CLOSE_TO_EXACT))
    totals = both.groupby(["kind", "model"], sort=False)[["wrong", "lists"]].sum()
    cells = [f"{wrong:,} of {lists:,}" for wrong, lists in totals.to_numpy()]
    return pd.Series(cells, totals.index, dtype=str).unstack(sort=False)
