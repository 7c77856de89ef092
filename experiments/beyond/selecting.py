"""How a model drops an item, and how it stops after three."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

import interp
from experiments.beyond.models import first_seeds
from experiments.findings import Drawn
from experiments.measurements import measurement, shipped
from experiments.paper.sections import NOT_RUN
from experiments.presenting import pick, stacked, tenths
from interp.views.figures import style

FILTERS = ["reds", "no_stars"]
DROPPED, KEPT, ANSWER, BOTH = "dropped items", "kept items", "answer so far", "dropped and answer"
_PATCHED = {
    DROPPED: lambda token: token["kept"] == 0,
    KEPT: lambda token: token["kept"] == 1,
    ANSWER: lambda token: token["segment"] == "answer",
    BOTH: lambda token: (token["kept"] == 0) | (token["segment"] == "answer"),
}
TRUE, LATER, REPEATED = "1st, 2nd, 3rd", "3rd, 4th, 5th", "1st, 1st, 1st"
_FED_RANKS = {TRUE: [0, 1, 2], LATER: [2, 3, 4], REPEATED: [0, 0, 0]}
OUTPUTS, INPUTS = "in the answer", "in the input"
_HIDDEN = {
    OUTPUTS: interp.Relation("outputs", lambda _, key: key.has_role("output") & (key["rank"] < 2)),
    INPUTS: interp.Relation("inputs", lambda _, key: (key["kept"] == 1) & (key["rank"] < 2)),
}


@interp.experiment
def selecting(runs: interp.Runs, seed: int, full: bool) -> dict:
    """Dropping items, and stopping after three

    Is an item dropped in layer 0, or passed over in layer 1? We run a list under a task that drops
    items, and patch in the stream after layer 0 from the same list under copy. We then look at the
    first step where copy wants an item that the task drops. If layer 0 marks that item, patching
    the dropped items brings it back. If layer 1's query passes over it, patching the answer so far
    does. Patching the kept items is the control.

    And how does a model without positions stop after three? It could count what it has written,
    or see that two items of the input sort before the last one. So we feed it answers that begin at
    the third item, or repeat the first. Then we knock out one layer's attention from the third item
    of a true answer to the first two, and as a control to those same two in the input.
    """
    if not (models := first_seeds(runs, "six-select-hard")):
        return {"finding": NOT_RUN}
    table, source = interventions.read_or_measure(next(iter(models.values())), seed, afresh=full)

    def share(test: str, condition: str, at: object) -> str:
        means = pick(table, test=test, condition=condition, at=at)["mean"]
        return " to ".join(map(tenths, sorted(set(means))))

    return {
        "finding": "Patching layer 0 at the dropped items brings one back in "
        f"{share('patch', DROPPED, FILTERS)} of lists under a filter, against "
        f"{share('patch', ANSWER, FILTERS)} at the answer so far.",
        "Dropping and stopping\nLines are 95% intervals over lists.": _draw(table),
        "duplicates": f"At the kept items, the control, it is "
        f"{share('patch', KEPT, FILTERS)}. A duplicate comes back in "
        f"{share('patch', DROPPED, 'one_of_each')} from the dropped items, in "
        f"{share('patch', ANSWER, 'one_of_each')} from the answer so far, and in "
        f"{share('patch', BOTH, 'one_of_each')} from both.",
        "stopping": "A model that only counted would stop after the first item three times over, "
        f"and this one does in {share('feed', REPEATED, 'after 3')} of lists. One that only "
        "ranked would stop after the third item alone, and this one does in "
        f"{share('feed', LATER, 'after 1')}. After the third and fourth it stops in "
        f"{share('feed', LATER, 'after 2')}, and after a true answer in "
        f"{share('feed', TRUE, 'after 3')}. That last share is "
        f"{share('knock out', OUTPUTS, 'layer 0')} if layer 0 cannot see the first two "
        f"items of the answer, and {share('knock out', OUTPUTS, 'layer 1')} if layer 1 "
        f"cannot. Hiding them in the input leaves {share('knock out', INPUTS, 'layer 0')} "
        f"and {share('knock out', INPUTS, 'layer 1')}.",
        "not settled": "This is one seed. The fed answers are unlike any in training, so they rule "
        "out the two simple accounts without giving the model's own rule. A knockout also takes "
        "away more attention from some keys than from others.",
        "source": source,
    }


@measurement("selecting", shipped("six-select"))
def interventions(
    model: interp.Transformer, seed: int = 0, sequences: int = 200, length: int = 12
) -> pd.DataFrame:
    """For each `test`, `condition` and `at`: the share of lists in which the outcome is seen."""
    lines = {}
    for task in [*FILTERS, "one_of_each"]:
        pairs = _parting_between_items(model, task, sequences, length, seed)
        for name, where in _PATCHED.items():
            with interp.patch(model, pairs, "blocks.0.hook_resid_post", where=where):
                came_back = interp.evaluate_pairs(model, pairs)["source_accuracy"]
            lines["patch", name, task] = came_back.to_numpy()
    lines |= dict(_stopping(model, model.suite.sample(sequences, length, seed=seed, task="top_3")))
    tables = {
        key: pd.DataFrame({"sequence": range(len(seen)), "share": seen.astype(float)})
        for key, seen in lines.items()
    }
    keys = ["test", "condition", "at"]
    return interp.summarize(stacked(tables, *keys), keys, "share", seed=seed)


def _parting_between_items(
    model: interp.Transformer, task: str, n: int, length: int, seed: int
) -> interp.Pairs:
    """Lists whose first item is kept, and that go on after a dropped one, paired with copy."""
    batch = model.suite.sample(10 * n, length, seed=seed, task=task)
    kept = batch.layout["kept"][batch.layout.mask("input")].reshape(len(batch), length)
    first_dropped = kept.argmin(axis=1)
    (rows,) = np.nonzero((first_dropped > 0) & (first_dropped < batch.answer_lengths))
    return model.suite.pairs(batch[rows[:n]], "task", to="copy")


@torch.no_grad()
def _stopping(model: interp.Transformer, batch: interp.Batch) -> Iterator[tuple[tuple, np.ndarray]]:
    """Whether the model stops, list by list, under each condition."""
    # Token ids ascend in the order of top_3's keys.
    in_order = batch.tokens[batch.mask("input")].view(len(batch), -1).sort(dim=1).values
    start = batch.tokens[:, : model.suite.vocab.first_step(in_order.shape[1]) + 1]

    def stops(ranks: list[int]) -> np.ndarray:
        logits = model(torch.cat([start, in_order[:, ranks]], dim=1))[:, -len(ranks) :]
        return (model.suite.best_tokens(logits) == model.suite.vocab.eos).numpy()

    for name, ranks in _FED_RANKS.items():
        for count, stopped in enumerate(stops(ranks).T, start=1):
            yield ("feed", name, f"after {count}"), stopped
    for layer in range(model.cfg.n_layers):
        heads = [head for head in model.all_head_labels() if head.startswith(f"L{layer}H")]
        for name, keys in _HIDDEN.items():
            with interp.knock_out(model, heads, keys, where=_is_third_output):
                stopped = stops(_FED_RANKS[TRUE])[:, -1]
            yield ("knock out", name, f"layer {layer}"), stopped


def _is_third_output(token: interp.Positions) -> np.ndarray:
    return token.has_role("output") & (token["rank"] == 2)


def _draw(table: pd.DataFrame) -> Drawn:
    panels = {
        "patch": ("Patched after layer 0", "the item comes back"),
        "feed": ("Fed these items", "it stops"),
        "knock out": ("The first two items hidden", "it stops after three"),
    }
    with style.for_a_page():
        figure = style.Figure(figsize=(5.5, 5.2), layout="constrained")
        axes = figure.subplots(len(panels))
        for axis, (test, (title, ylabel)) in zip(axes, panels.items(), strict=True):
            lines = pick(table, test=test)
            interp.plot_summary(lines, "at", "condition", ylabel=ylabel, ax=axis)
            axis.set(title=title, ylim=(-0.06, 1.06))
    return figure, table
