"""Concept erasure: does the model use what a probe reads? Erase it, and see."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.analyses.activations.collecting import collect
from interp.analyses.activations.core import Activations, check_collected
from interp.analyses.activations.reading import flat
from interp.analyses.causal.leace import Concept, LeaceEraser, TaskAndLength, concepts_of
from interp.analyses.probes.api import probe
from interp.analyses.probes.targets import Target
from interp.errors import InputError
from interp.evaluation.provenance import with_provenance
from interp.evaluation.scores import evaluate
from interp.evaluation.summary import summarize
from interp.interventions.replacing import name_of
from interp.interventions.source_runs import SourceRunner
from interp.limits import check_whole
from interp.model.hook_points import attached_edits, editing, hook_tables
from interp.model.passes import Pass
from interp.model.sites import check_is_ours, find_sites, layer_of
from interp.model.transformer import Transformer
from interp.model.user_hooks import writing_hooks
from interp.runs.fingerprints import model_name
from interp.seeds import stream
from interp.tasks import Batch, Roles, Selection, Where

Concepts = dict[TaskAndLength, Concept]
Erasers = dict[TaskAndLength, LeaceEraser]


def erase(
    model: Transformer, acts: Activations, target: Target, *, seed: int = 0
) -> AbstractContextManager[None]:
    """Linear concept erasure (LEACE), at the site and the positions that `acts` came from.

    Each task and length gets an eraser: the least change that leaves no linear trace of the target.
    It is fitted on two thirds of the sequences, and a fresh probe must fail on the rest, with an
    AUC of at most 0.65 for every class, or an R squared of at most 0.1.

    An eraser runs only where it was checked: on the weights, tasks and lengths of `acts`, under
    the hooks and interventions that they were collected under. If you add an edit or an ablation
    that may change its input, it must pass the check again. A patch or a hook there is refused.

    Args:
        model: The model that `acts` were collected from.
        acts: From `collect`. Each task and length needs at least 18 tokens per dimension.
        target: What to erase, as for `fit_probe`. A list of columns erases them all.
        seed: For the check.

    Returns:
        A context manager, within which the target is erased.

    Raises:
        InputError: If `acts` are another model's, have only some tokens of a position, or are too
            few to erase the target in new sequences; or if the eraser is then run anywhere else.
    """
    check_is_ours(model)
    check_collected(acts)
    is_changed = "," in acts.site  # by `map` or `by_row`
    if is_changed or acts.tokens is None or acts.measured_on.get("model") != model_name(model):
        raise InputError(
            "An eraser is fitted on this model's own activations, as interp.collect gives them."
        )
    _check_has_whole_positions(acts)
    concepts = concepts_of(acts, target, seed)
    return _Erasure(model, acts, concepts, {key: c.checked_eraser() for key, c in concepts.items()})


def erasure_effects(
    model: Transformer,
    batch: Batch,
    site: str,
    target: Target,
    *,
    role: Roles = "input",
    where: Where = None,
    controls: int = 19,
    seed: int = 0,
) -> pd.DataFrame:
    """Amnesic probing: whether a target can be read at a site, and whether the model uses it there.

    The erasers are those of `erase`, and all scores are on the third of the sequences held out.

    Any erasure does some damage, so random targets of the same kind are erased too, like a probe's
    control task. The target's values are shuffled among the items, or among the labels, ranks,
    positions, next items or next labels if it is a function of those. A target that correlates with
    a feature that is used takes some of that feature with it, which these controls do not.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run, under teacher forcing. It needs as many as `erase` does.
        site: A hook's name, or a component.
        target: What to erase, as for `fit_probe`.
        role: The tokens to erase it at.
        where: Only the tokens that pass a test, or are true in booleans. Choose whole positions.
        controls: How many random targets to erase. A meaningless target costs more than all of
            them with a chance of 1 in `controls + 1`.
        seed: For the split, the probes, the controls and the intervals.

    Returns:
        A line per `task`, `length` and `metric`. `read_before` and `read_after` are a fresh probe's
        accuracy or r2, beside `chance`. `baseline` is the model's score, and `drop` what the
        erasure takes from it, between `low` and `high`. `random_drop` is the mean drop for a random
        target, `random_low` and `random_high` the least and the most, and `random_by` the column
        that was shuffled. The eraser has a `rank`, and a `size`: the mean squared change, as a
        share of the variance. Labels say which item comes next, so "label_accuracy" scores the
        answer's order, and "item_accuracy" its copying too.

    Raises:
        InputError: If the sequences are too few to erase the target in new ones.
    """
    check_whole("controls", controls)
    acts = collect(model, batch, site, role, where=where)
    _check_has_whole_positions(acts)
    concepts = concepts_of(acts, target, seed)
    erasers = {key: concept.checked_eraser() for key, concept in concepts.items()}
    readings = {key: _readings(concept, erasers[key]) for key, concept in concepts.items()}

    held_out = np.unique(np.concatenate([c.meta["row"][c.is_held_out] for c in concepts.values()]))
    # A hook or a patch may be made for the rows of this very batch.
    rows = held_out if model.intervention == "none" else np.arange(len(batch))
    intact = evaluate(model, batch[rows]).set_axis(rows).loc[held_out]
    metrics = [name for name in ("item_accuracy", "label_accuracy") if intact[name].notna().any()]
    keys = ["task", "length"]

    def drops(under: Erasers) -> pd.DataFrame:
        with _Erasure(model, acts, concepts, under):
            scores = evaluate(model, batch[rows]).set_axis(rows).loc[held_out]
        return intact[["sequence", *keys]].join(intact[metrics] - scores[metrics])

    def means(scores: pd.DataFrame) -> Any:
        return scores.groupby(keys)[metrics].mean().rename_axis(columns="metric").stack()

    rng, by_chance = stream(seed, "erasure controls"), pd.DataFrame()
    for draw in range(controls):
        random_erasers = {
            key: concept.fit(concept.control_target(readings[key]["random_by"], rng))
            for key, concept in concepts.items()
        }
        by_chance[draw] = means(drops(random_erasers))

    bounds = dict.fromkeys(metrics, (-1, 1))
    table = summarize(drops(erasers), keys, metrics, bounds=bounds, seed=seed)
    table = table.rename(columns={"mean": "drop"}).set_index([*keys, "metric"])
    table.insert(0, "baseline", means(intact))
    for column, statistic in {"drop": "mean", "low": "min", "high": "max"}.items():
        table[f"random_{column}"] = by_chance.agg(statistic, axis=1)
    table = pd.DataFrame(readings.values()).merge(table.reset_index()).assign(site=site)
    first = [*keys, "target", "metric", "read_before", "read_after", "chance", "baseline", "drop"]
    first += ["low", "high", "random_drop", "random_low", "random_high"]
    return with_provenance(table[[*first, *table.columns.drop(first)]], model, batch, "teacher")


def _check_has_whole_positions(acts: Activations) -> None:
    for _, lines in acts.meta.groupby(["task", "length"]):
        if len(lines) != lines["row"].nunique() * lines["pos"].nunique():
            raise InputError(
                "An eraser acts on every token at its positions, and these activations lack some. "
                "Select whole rows or whole positions. Where answers differ in length, only the "
                "prompt's positions are whole."
            )


def _readings(concept: Concept, eraser: LeaceEraser) -> dict[str, Any]:
    """What a probe reads in the held-out sequences, and how much the eraser changes them."""
    values, meta = concept.values[concept.is_held_out], concept.meta[concept.is_held_out]
    erased, target = concept.erased(eraser, values), concept.target.add_prefix("target ")
    both = (Activations.from_arrays(x, meta[["sequence"]].join(target)) for x in (values, erased))
    before, after = (probe(acts, list(target), seed=concept.seed).iloc[0] for acts in both)
    return meta[["task", "length"]].iloc[0].to_dict() | {
        "target": concept.name,
        "read_before": before[before["scoring"]],
        "read_after": after[after["scoring"]],
        "chance": after["chance"],
        "random_by": concept.control_column(),
        "rank": int(eraser.proj_left.any(dim=0).sum()),
        "size": float(np.square(erased - values).mean() / values.var(axis=0).mean()),
    }


class _Erasure(editing):
    """Gives each row the eraser of its task and length, and runs nowhere that it is unchecked."""

    def __init__(
        self, model: Transformer, acts: Activations, concepts: Concepts, erasers: Erasers
    ) -> None:
        (self._site,) = find_sites(model, acts.site)
        self._acts, self._concepts, self._erasers = acts, concepts, erasers
        self._target = next(iter(concepts.values())).name
        self._positions = {key: concept.meta["pos"].unique() for key, concept in concepts.items()}
        self._runner = SourceRunner(model, [self._site.hook])
        code = name_of(*(eraser.proj_right for eraser in erasers.values()))
        where = Selection.of(model.suite, acts.meta["role"].unique().tolist()).describe([acts.site])
        note = f"the erasure of {self._target} ({code}) from {where}"
        super().__init__(model, {self._site.hook: self._erase}, note, self._runner)

    def __enter__(self) -> None:
        if self.model.intervention != self._acts.intervention:
            raise self._unchecked(f"it is entered under {self.model.intervention!r}")
        self._hooks = [hook for _, hook, *_ in writing_hooks(self.model)]
        tables = [table for module in self.model.modules() for table in hook_tables(module)]
        self._handles = [(table, handle) for table in tables for handle in table]
        if any(name == self._site.hook for name, *_ in writing_hooks(self.model)):
            raise InputError(
                f"An eraser would run before your hook on {self._site.hook}, and was fitted on "
                "what comes after it. Write that hook as an interp.edit."
            )
        self._checked_under = [self._earlier_edits()]
        super().__enter__()

    def _erase(self, activation: Tensor, forward_pass: Pass) -> Tensor:
        self._check_still_erases()
        layout, erased = forward_pass.layout, activation.clone()
        at_site = erased if self._site.head is None else erased[:, :, self._site.head]
        for task, length in np.unique(np.stack([layout.tasks, layout.lengths], axis=1), axis=0):
            key = (self.model.suite.task_names[task], length)
            if key not in self._erasers:
                raise InputError(
                    f"This eraser was not fitted on {key[0]} at length {length}. Collect that task "
                    "and length too."
                )
            is_row = (layout.tasks == task) & (layout.lengths == length)
            is_position = np.isin(forward_pass.positions, self._positions[key])
            chosen = torch.from_numpy(is_row[:, None] & is_position)
            x = at_site[chosen]
            at_site[chosen] = self._erasers[key](x.flatten(1).cpu().double()).to(x).view_as(x)
        return erased

    def _check_still_erases(self) -> None:
        if model_name(self.model) != self._acts.measured_on["model"]:
            raise self._unchecked("the model's weights have changed since")
        if any(handle not in table for table, handle in self._handles):
            raise self._unchecked("a hook has been removed since")
        for name, hook, *_ in writing_hooks(self.model):
            if self._may_precede(name) and getattr(hook, "unwatched", hook) not in self._hooks:
                raise self._unchecked(f"your hook on {name} has been added since")
        edits = self._earlier_edits()
        if edits not in self._checked_under:
            if any(is_row_specific for _, is_row_specific in edits):
                raise self._unchecked("it cannot be checked under a patch that was added since")
            for key, concept in self._concepts.items():
                if cause := concept.failure(self._erasers[key], self._held_out_now(concept)):
                    raise self._unchecked(f"under {self.model.intervention!r}, {cause}")
            self._checked_under.append(edits)

    def _held_out_now(self, concept: Concept) -> np.ndarray:
        """What reaches the eraser on the held-out sequences, under the edits that are on now."""
        meta, hook = concept.meta[concept.is_held_out], self._site.hook
        rows, lines = np.unique(meta["row"], return_inverse=True)
        tokens: Any = self._acts.tokens
        with torch.no_grad():
            captured = self._runner.capture(tokens[rows], [hook])[hook].cpu()
        return flat(self._site, captured[lines, meta["pos"].tolist()]).numpy()

    def _earlier_edits(self) -> list[tuple[str, bool]]:
        edits = (edit for hook, edit in attached_edits(self.model) if self._may_precede(hook))
        return [(edit.describe(), edit.row_specific) for edit in edits]

    def _may_precede(self, hook: str) -> bool:
        """At the eraser's own hook, whatever is added later runs after it."""
        is_in_a_later_layer = 0 <= self._site.layer < layer_of(hook)
        return hook != self._site.hook and not is_in_a_later_layer

    def _unchecked(self, cause: str) -> InputError:
        return InputError(
            f"The eraser of {self._target} was checked under {self._acts.intervention!r}, and "
            f"{cause}. Put the other interventions on first, then collect again and call erase."
        )
