"""What ablating or patching each component does to the answer."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.analyses.causal.gradients import estimate_rises
from interp.analyses.causal.targets import EdgeTargets, SiteTargets, Targets, columns_of
from interp.errors import InputError, check_choice, check_choices
from interp.evaluation.answers import MODES, decode_answers
from interp.evaluation.intervals import UNBOUNDED
from interp.evaluation.pairs import LOG_PROBS, PAIR_METRICS, differing_steps, pair_scores
from interp.evaluation.provenance import with_provenance
from interp.evaluation.scores import evaluate
from interp.evaluation.summary import summarize
from interp.interventions.ablation import Ablation
from interp.interventions.edges import find_edges, find_paths
from interp.interventions.patching import check_is_patched_from, check_pairs
from interp.interventions.replacing import Units, each_unit, find_units
from interp.limits import check_whole
from interp.model.loss import is_scored
from interp.model.passes import Pass
from interp.model.running.decoding import check_logits
from interp.model.running.routes import choose_route
from interp.model.sites import Site, SiteNames, components
from interp.model.transformer import Transformer
from interp.tasks import Batch, Pairs, Roles, Selection, Where

# Each target's intervention in words, and what it does to each row's scores.
Rises = tuple[list[str], Float[np.ndarray, "target batch metric"]]

_STEPS = 8


def ablation_effects(
    model: Transformer,
    batch: Batch,
    sites: SiteNames | None = None,
    *,
    mode: str | Iterable[str] = "teacher",
    units: Units = None,
    by_unit: bool = False,
    seed: int = 0,
    **options: Any,
) -> pd.DataFrame:
    """The drop in each score when one head, MLP or neuron at a time is ablated.

    Args:
        model: The model. Interventions that are on stay on.
        batch: The rows to score.
        sites: What `ablate` takes. By default, every head and MLP.
        mode: One of `evaluate`'s modes, or several.
        units: Ablate only these coordinates of each site.
        by_unit: Ablate one coordinate at a time, and give its number in a column `unit`.
        seed: For the ablation and the intervals.
        **options: Passed to `ablate`.

    Returns:
        A line per `component`, `task`, `metric` and `mode`. `mean`, `low` and `high` describe the
        drop, taken row by row, and `baseline` is the score without the ablation.

    Raises:
        InputError: For an unknown site or mode, or an option that `ablate` refuses.
    """
    ablated = _find_sites(model, sites, units, by_unit)
    ablation = Ablation(model, ablated, seed=seed, **options)
    names, summaries = [columns_of(site, by_unit) for site in ablated], []
    for mode_name in check_choices("mode", mode, MODES):
        intact = evaluate(model, batch, mode_name)
        metrics = list(intact.filter(["item_accuracy", "label_accuracy", "exact", "log_prob"]))
        if model.suite.selects:  # then when to stop is a part of the task
            metrics.append("eos_accuracy")
        changes = []
        for site in ablated:
            with ablation.of([site]):
                drops = evaluate(model, batch, mode_name)
            drops[metrics] = intact[metrics].astype(float) - drops[metrics].astype(float)
            changes.append(drops)
        summaries.append(_summarize_changes(pd.concat(changes), names, intact, metrics, seed))
    return _labelled(summaries, "drop")


def _find_sites(
    model: Transformer, names: SiteNames | None, units: Units, by_unit: bool
) -> list[Site]:
    sites = find_units(model, components(model) if names is None else names, units)
    return each_unit(model, sites) if by_unit else sites


def evaluate_pairs(
    model: Transformer, pairs: Pairs, *, at: str = "first", by_step: bool = False
) -> pd.DataFrame:
    """Teacher-force `pairs.base`, and score it against both answers at the step where they part.

    Args:
        model: The model, usually under a patch.
        pairs: From `model.suite.pairs`.
        at: "first" is the first item at which the answers differ. Up to there, the model has been
            fed items of both. "every" adds the later ones, at which it has been fed the base's.
            If one answer is shorter, its EOS is the last step that is compared.
        by_step: Give a line for each `row` and `step` that is scored. It merges with
            `pairs.source.deciding_keys()`.

    Returns:
        A line per row, with its means over those steps, or NaN if the answers do not differ.
        `base_accuracy` and `source_accuracy` need the whole item and its label. `log_prob_diff` is
        `source_log_prob` less `base_log_prob`. `paired_by` says what the pairs differ in.

    Raises:
        InputError: If the pairs are of another suite or not those of the patch that is on, or if
            the logits hold NaN.
    """
    check_pairs(model, pairs)
    check_is_patched_from(model, pairs)
    return _pair_table(model, pairs, at, by_step)


def _pair_table(model: Transformer, pairs: Pairs, at: str, by_step: bool = False) -> pd.DataFrame:
    check_choice("at", at, ["first", "every"])
    rows = pairs.base.rows.assign(source_task=pairs.source.rows["task"])
    if by_step:
        table = rows.join(_scores_by_step(model, pairs, at), how="inner").reset_index()
    else:
        table = rows.join(_scores_by_row(model, pairs, at))
    mode = "teacher" if at == "first" else "teacher, at every differing step"
    return with_provenance(table.assign(paired_by=pairs.change), model, pairs.base, mode)


def _scores_by_row(model: Transformer, pairs: Pairs, at: str) -> pd.DataFrame:
    columns = np.empty((len(pairs.base), len(PAIR_METRICS)))
    for answers in decode_answers(model, pairs.base, "teacher"):
        base, source = pairs.base[answers.rows].tokens, pairs.source[answers.rows].tokens
        scores = pair_scores(model, answers.logits, base, source, at)
        columns[answers.rows] = torch.stack(list(scores.values()), dim=1).numpy()
    return pd.DataFrame(columns, columns=PAIR_METRICS)


def _scores_by_step(model: Transformer, pairs: Pairs, at: str) -> pd.DataFrame:
    parts = []
    for answers in decode_answers(model, pairs.base, "teacher"):
        base, source = pairs.base[answers.rows].tokens, pairs.source[answers.rows].tokens
        steps = differing_steps(model, answers.logits, base, source, at)
        scores = dict(zip(PAIR_METRICS, steps.scores.numpy(), strict=True))
        columns = {"row": answers.rows[steps.row.numpy()], "step": steps.step.numpy()} | scores
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts).sort_values(["row", "step"]).set_index("row")


def patching_effects(
    model: Transformer,
    pairs: Pairs,
    sites: SiteNames | None = None,
    *,
    to: SiteNames | None = None,
    role: Roles = None,
    where: Where = None,
    units: Units = None,
    by_unit: bool = False,
    at: str = "first",
    method: str = "exact",
    steps: int | None = None,
    along: str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """The rise in each of `evaluate_pairs`'s scores when one site or edge at a time is patched.

    docs/interventions.md says how well the estimates rank the exact effects, and at what cost.

    Args:
        model: The model. Interventions that are on stay on.
        pairs: From `model.suite.pairs`.
        sites: What `patch` takes, or with `to`, what `patch_path` takes as senders. By default,
            every head and MLP, or every sender that comes before a receiver. "edges" stands for all
            of `model.edges`, and some of those can be named.
        to: Patch only each site's direct path to these receivers.
        role: Patch only the positions with this role, or with any of several.
        where: Patch only the tokens that pass a test, or are true in booleans.
        units: Patch only these coordinates of each site.
        by_unit: Patch one coordinate at a time, and give its number in a column `unit`.
        at: The steps to score, as in `evaluate_pairs`.
        method: "exact" runs each patch. "gradient" is attribution patching, from the slope at the
            base. "integrated" is integrated gradients, over several points between base and source.
        steps: For "integrated", the number of points. By default 8.
        along: For "integrated", what moves from base to source. With "site", the default, each
            site does in turn, and the estimate tends to the exact effect as `steps` grows. With
            "input", the embeddings do: all sites share those passes, but it does not tend to it.
        seed: For the intervals.

    Returns:
        A line per `component` or `edge`, `task` and `metric`. `mean`, `low` and `high` describe the
        rise, taken row by row, and `baseline` is the score without patching. An estimate says that
        it is one in `effect`, `intervention` and `method`. It has no accuracies, which have no
        gradient, and its interval covers the choice of sequences but not its own error.

    Raises:
        InputError: For an unknown site, receiver or method; for `steps` or `along` with another
            method; if no pair's answers differ; or if no gradient reaches the sites.

    Examples:
        >>> import interp
        >>> model = interp.constructed_model()
        >>> pairs = model.suite.pairs(model.suite.sample(4, length=5), "task")
        >>> effects = interp.patching_effects(model, pairs, "L0H0", method="gradient")
        >>> set(effects["effect"]), effects["metric"].unique().tolist()
        ({'estimated rise'}, ['base_log_prob', 'source_log_prob', 'log_prob_diff'])
    """
    along, steps = _check_method(method, along, steps)
    tokens = Selection.of(model.suite, role, where)
    targets = _find_targets(model, pairs, tokens, sites, to, units, by_unit)
    tokens.check_batch(pairs.base)
    intact = _pair_table(model, pairs, at)
    if intact["log_prob_diff"].isna().all():
        raise InputError("The two answers are the same in every pair. Sample longer sequences.")

    if method == "exact":
        metrics, effect = PAIR_METRICS, "rise"
        notes, rises = _exact_rises(targets, pairs, at, intact)
    else:
        metrics, effect = LOG_PROBS, "estimated rise"
        notes, rises = _estimated_rises(targets, pairs, at, intact, along, steps)
    table = pd.concat([intact] * len(notes)).assign(intervention=np.repeat(notes, len(intact)))
    table[metrics] = np.concatenate(rises)
    summary = _summarize_changes(table, targets.columns, intact, metrics, seed)
    return _labelled([summary], effect).assign(method=method)


def _find_targets(
    model: Transformer,
    pairs: Pairs,
    tokens: Selection,
    sites: SiteNames | None,
    to: SiteNames | None,
    units: Units,
    by_unit: bool,
) -> Targets:
    if isinstance(sites, Iterator):  # which can be read only once
        sites = list(sites)
    names = [sites or ""] if isinstance(sites, str | None) else list(map(str, sites))
    has_edges = names == ["edges"] or any("->" in name for name in names)
    if to is None and not has_edges:
        return SiteTargets(model, pairs, tokens, _find_sites(model, sites, units, by_unit), by_unit)
    if units is not None or by_unit:
        raise InputError("An edge carries a sender's whole output. Drop units and by_unit.")
    if to is not None:
        return EdgeTargets(model, pairs, tokens, find_paths(model, sites, to), "component")
    edges = model.edges if names == ["edges"] else find_edges(model, names)
    return EdgeTargets(model, pairs, tokens, {edge: [edge] for edge in edges}, "edge")


def _check_method(method: str, along: str | None, steps: int | None) -> tuple[str | None, int]:
    """The line to integrate along, if any, and the number of points on it."""
    check_choice("method", method, ["exact", "gradient", "integrated"])
    if method != "integrated":
        if steps is not None or along is not None:
            raise InputError(f"method={method!r} takes no steps or along. Pass 'integrated'.")
        return None, 1
    along = "site" if along is None else along
    check_choice("along", along, ["site", "input"])
    return along, check_whole("steps", _STEPS if steps is None else steps)


@torch.no_grad()
def _exact_rises(targets: Targets, pairs: Pairs, at: str, intact: pd.DataFrame) -> Rises:
    route = choose_route(targets.model, "capture")
    scores = np.empty((len(targets.notes), len(intact), len(PAIR_METRICS)))
    if route.chunked:
        for rows, part in route.split(pairs.base):
            source = pairs.source[rows].tokens
            for number, logits in _patched_logits(targets, part.tokens, rows):
                by_metric = pair_scores(targets.model, logits, part.tokens, source, at)
                scores[number, rows] = torch.stack(list(by_metric.values()), dim=1).numpy()
    else:
        for number in range(len(scores)):
            with targets.patched(number):
                scores[number] = _scores_by_row(targets.model, pairs, at)
    return _interventions(targets), scores - intact[PAIR_METRICS].to_numpy()


def _patched_logits(
    targets: Targets, tokens: Int[Tensor, "batch pos"], rows: Int[np.ndarray, " batch"]
) -> Iterator[tuple[int, Float[Tensor, "scored d_out"]]]:
    """A stock model's, under each target's patch. Targets share the layers that precede them."""
    model = targets.model
    forward_pass = Pass(model.suite, tokens.to(model.cfg.device), rows)
    scored, layers = is_scored(model.suite.vocab, tokens), np.maximum(targets.layers, 0)
    for layer in np.unique(layers).tolist():
        with targets.upstream():
            start = model._run(forward_pass, layers=slice(layer)) if layer else None
        for number in np.flatnonzero(layers == layer).tolist():
            with targets.patched(number):
                stream = model._run(forward_pass, start, slice(layer, None))
                logits = check_logits(model, model.unembed(stream[:, :-1][scored]))
            yield number, logits.float().cpu()


def _interventions(targets: Targets) -> list[str]:
    """What `model.intervention` is under each target's patch."""
    names = []
    for number in range(len(targets.notes)):
        with targets.patched(number):
            names.append(targets.model.intervention)
    return names


def _estimated_rises(
    targets: Targets, pairs: Pairs, at: str, intact: pd.DataFrame, along: str | None, steps: int
) -> Rises:
    estimates = estimate_rises(targets, pairs, along, steps, at)
    estimates[:, intact["log_prob_diff"].isna()] = np.nan
    estimator = f"{steps} gradients along the {along}" if along else "the gradient"
    # A name of its own, so that `summarize` never pools an estimate with an exact effect.
    return [f"{name}, estimated from {estimator}" for name in _interventions(targets)], estimates


def _summarize_changes(
    changes: pd.DataFrame, names: list[dict], intact: pd.DataFrame, metrics: list[str], seed: int
) -> pd.DataFrame:
    """`changes` has `intact`'s rows for each target in turn, and `names` has its columns."""
    named = pd.DataFrame(names)
    table = changes.assign(**{name: named[name].to_numpy().repeat(len(intact)) for name in named})
    # A change can have either sign, though a sample may show only one.
    bounds = {name: UNBOUNDED if "log_prob" in name else (-1.0, 1.0) for name in metrics}
    summary = summarize(table, [*named, "task"], metrics, bounds=bounds, seed=seed)
    baseline = intact.groupby("task")[metrics].mean().rename_axis(columns="metric").stack()
    return summary.join(baseline.rename("baseline"), on=["task", "metric"])


def _labelled(summaries: list[pd.DataFrame], effect: str) -> pd.DataFrame:
    """Say beside `mean` that it is no score, and which way it counts."""
    table = pd.concat(summaries, ignore_index=True)
    table.insert(table.columns.get_loc("mean"), "effect", effect)
    return table
