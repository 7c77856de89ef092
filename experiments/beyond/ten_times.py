"""How well two models do at ten times their training length, and what the label gaps add."""

import numpy as np
import pandas as pd
import torch

import interp
import training
from experiments.beyond.lengths import a_sequence_per_row
from experiments.beyond.models import first_seeds
from experiments.findings import draw_summary
from experiments.measurements import measurement, shipped
from experiments.paper.sections import NOT_RUN
from experiments.presenting import pick, plain_means, tenths
from interp.model.positions import gap_scores

WITH_GAPS, WITHOUT = "six-task-10x", "six-task-250"
LENGTHS = (1, 2, 5, 10, 25, 50, 100, 150, 200, 250)
_MODELS = shipped(*(f"{name}-quick-{seed}" for name in (WITH_GAPS, WITHOUT) for seed in (0, 1)))
_METRICS = ["item_accuracy", "label_accuracy", "exact"]
_WIDEST_GAP = 40


@measurement("ten-times", _MODELS)
def by_length(
    model: interp.Transformer, seed: int = 0, lengths: tuple[int, ...] = LENGTHS, rows: int = 100
) -> pd.DataFrame:
    """A line per length and task: teacher-forced accuracies, and `exact` under free decoding."""
    tables = []
    for length in lengths:
        batch = a_sequence_per_row(model.suite, rows, (length, length), seed)
        exact = interp.evaluate(model, batch, "free")["exact"]
        tables.append(interp.evaluate(model, batch).assign(exact=exact))
    groups = pd.concat(tables).groupby(["length", "task"], sort=False)
    return groups[_METRICS].mean().reset_index()


def scores_by_gap(model: interp.Transformer, batch: interp.Batch) -> pd.DataFrame:
    """What a gap adds to each head's score before length scaling, on average over answer items.

    The term is linear in its weights, so their mean gives its mean exactly.
    """
    gaps = np.arange(-_WIDEST_GAP, _WIDEST_GAP + 1)
    query, keys = torch.tensor([[_WIDEST_GAP]]), torch.from_numpy(_WIDEST_GAP + gaps)[None]
    tables = []
    for layer, n_heads in enumerate(model.cfg.heads):
        acts = interp.collect(model, batch, f"blocks.{layer}.attn.hook_gap_weights", "output")
        for task in acts.meta["task"].unique():
            weights = torch.from_numpy(acts.where(task=task).values.mean(0))
            by_head = gap_scores(weights.view(1, 1, n_heads, -1), query, keys)[0, :, 0]
            for head, scores in enumerate(by_head.numpy()):
                line = {"task": task, "head": f"L{layer}H{head}", "gap": gaps, "score": scores}
                tables.append(pd.DataFrame(line))
    return pd.concat(tables, ignore_index=True)


@interp.experiment
def ten_times(runs: interp.Runs, seed: int) -> dict:
    """Ten times the training length

    Both models have 350 items and 256 labels, and are trained on lists of at most 25. six-task-250
    must learn how labels compare, as the paper's models do. six-task-10x is given that: each head's
    score has a term for the gap between two labels. It still learns the order of each feature, the
    tasks, and when to move on to the next group. The term is not the only difference: six-task-10x
    has fewer heads, half of its lists are cut from longer ones, and it ends on lists that are hard
    for it. Each length is tested on 100 lists a task. Writing freely, an answer counts only if
    every token is right.
    """
    scores, models = _stored_scores(runs), first_seeds(runs, WITH_GAPS)
    if scores.empty or not models:
        return {"finding": NOT_RUN}
    both = pd.concat([scores.assign(task="all"), scores])
    exact = plain_means(both, ["task", "run", "length"], ["exact"])
    longest = pick(exact, task="all", length=LENGTHS[-1])
    findings = [f"{tenths(line.mean)} for {line.run}" for line in longest.itertuples()]
    shade = training.preset(WITHOUT).recipe.lengths

    model = next(iter(models.values()))
    by_gap = scores_by_gap(model, model.suite.sample(20, shade[1], seed=seed))
    by_gap = plain_means(by_gap, ["task", "head", "gap"], ["score"])
    return {
        "finding": f"At length {LENGTHS[-1]}, the share of whole answers that are right is "
        f"{'; '.join(findings)}.",
        "Whole answers by length\nThe training lengths are shaded.": draw_summary(
            exact, "length", "run", panel="task", shade=shade, bands=False, sharey=True
        ),
        "What the gap adds to each head's score\nThe gap is the key's label less the query's. "
        "A head that peaks at +1 and falls away after it looks for the nearest later label.": (
            draw_summary(by_gap, "gap", "head", panel="task", bands=False, sharey=True)
        ),
        "The data": {"All scores, by length and task": scores},
        "source": f"{by_length.source} The gaps' scores were computed from the stored weights.",
    }


def _stored_scores(runs: interp.Runs) -> pd.DataFrame:
    """The stored lines on those of the models that are among `runs`."""
    tables = []
    for run in pick(runs.table, name=[WITH_GAPS, WITHOUT], has_weights=True).itertuples():
        lines = by_length.read(interp.load(runs.folders[run.name, run.recipe, run.seed]))
        if lines is not None:
            tables.append(lines.assign(run=f"{run.name}, seed {run.seed}"))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
