"""Collect a sortlens model's activations, with a line of `batch.meta` for each."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from interp import limits
from interp.analyses.activations.baselines import FROM_A_MODEL, Baselines, Source, model_sources
from interp.analyses.activations.core import Activations
from interp.analyses.activations.groups import prefixes
from interp.analyses.activations.matrices import as_matrix
from interp.analyses.activations.reading import Rows, check_size, flat, read_sites, untrained_like
from interp.errors import InputError
from interp.evaluation.answers import generated_meta, generated_tokens
from interp.evaluation.provenance import measured_on
from interp.model.blueprint import require_unchanged
from interp.model.inputs import Lists, as_batch
from interp.model.running.capture import capture
from interp.model.sites import Site, SiteNames, find_sites, is_attention_map
from interp.model.transformer import Transformer
from interp.tasks import Batch, Layout, Roles, Selection, Where


def collect(
    model: Transformer,
    batch: Lists,
    site: str,
    role: Roles = None,
    *,
    where: Where = None,
    mode: str = "teacher",
) -> Activations:
    """Cache one site's activations at each token of a batch (`run_with_cache`), with a table.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run, or text such as "copy: red circle solid, ...".
        site: A hook's name, or a component such as "L1H2", which gives that head's `hook_z`. A hook
            with a head axis gives its heads side by side.
        role: Keep only tokens with this role, or with any of a list. By default, all but padding.
        where: Only the tokens that pass a test of their columns, or are true in booleans.
        mode: "teacher" reads the model on the true answers (teacher forcing), and "rollout" or
            "free" on its own, as in `evaluate`.

    Returns:
        `values` of shape [tokens, width], and the line of `batch.meta` for each token. On the
        model's own answers, `meta` and the baselines are of what it said. At each step, the `next_`
        columns then hold what it said next, `wanted_` the true item, and `said_right` whether those
        agree. That is also False before a wrong task token or a missing EOS. An output's `rank` is
        the place at which it was said, and an input's stays its place in the true answer.

    Raises:
        InputError: For an attention map, an unknown site or role, or too many values to hold.

    Examples:
        >>> import interp
        >>> model = interp.load("six-task")
        >>> batch = model.suite.sample(4, length=10, task="copy")
        >>> collect(model, batch, "blocks.0.hook_resid_post", role="output").values.shape
        (40, 192)
    """
    if not isinstance(site, str):
        raise InputError(
            f"collect takes one site's name, not {site!r}. For several, use collect_many."
        )
    return collect_many(model, batch, site, role, where=where, mode=mode)[site]


def collect_many(
    model: Transformer,
    batch: Lists,
    sites: SiteNames,
    role: Roles = None,
    *,
    where: Where = None,
    mode: str = "teacher",
) -> dict[str, Activations]:
    """`collect` for several sites, from one pass.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run, or text such as "copy: red circle solid, ...".
        sites: Names of hooks or components.
        role: Keep only tokens with this role, or with any of a list. By default, all but padding.
        where: Only the tokens that pass a test of their columns, or are true in booleans.
        mode: As in `collect`.

    Returns:
        The activations, by site.

    Raises:
        InputError: For an attention map, an unknown site or role, or too many values to hold.
    """
    batch = as_batch(model, batch)
    chosen_sites = find_sites(model, sites)
    for site in chosen_sites:
        if is_attention_map(site.hook):
            raise InputError(f"{site.name} has no fixed width. Use score_heads or attention_maps.")
    tokens = Selection.in_batch(batch, role, where)
    n_tokens = _count_tokens(batch, role) if where is None else int(batch.mask(role, where).sum())
    if n_tokens == 0:
        raise InputError(f"This batch has no {tokens.describe(['token'])}. Choose others.")
    clean = _copy_if_possible(model)
    example_model = untrained_like(model, seed=0) if clean is None else clean
    check_size(n_tokens, _total_width(example_model, batch, chosen_sites))

    run = Rows(batch, generated_tokens(model, batch, mode))
    layout = Layout(model.suite, run.tokens)
    if not (mask := tokens.mask(layout, np.arange(len(batch)))).any():
        raise InputError(f"The model said no {tokens.describe(['token'])}. Try mode='rollout'.")
    matrices = read_sites(model, run, chosen_sites, mask)
    meta = batch.meta if mode == "teacher" else generated_meta(batch, run.tokens)
    meta = meta[mask[layout.mask()]].reset_index(drop=True)
    origin: dict[str, Any] = {"model": clean, "batch": batch, "tokens": run.tokens}
    origin |= {"suite": model.suite, "intervention": model.intervention}
    origin["measured_on"] = measured_on(model, batch) | {"mode": mode}
    origin["_contexts"] = prefixes(run.tokens.numpy())[mask]

    collected = {}
    for site, values in matrices.items():
        sources: dict[str, Source] = dict.fromkeys(FROM_A_MODEL, "the model cannot be copied")
        if clean is not None:
            sources = model_sources(clean, run, site.name, meta)
        baselines = Baselines.of(values, sources)
        collected[site.name] = Activations(
            values, meta.copy(), site.name, _baselines=baselines, **origin
        )
    return collected


def input_embeddings(model: Transformer) -> Activations:
    """The embedding of every pair of an item and a label, from the weights.

    Args:
        model: Its embeddings must be the stock ones.

    Returns:
        A row for each pair, which is 6,250 in the paper's suite. `meta` has the features, `label`
        and `item`.

    Raises:
        InputError: If the embeddings' code was changed, or the pairs are too many to hold.
    """
    require_unchanged(model, "input_embeddings", ["embed", "pos_embed"])
    vocab = model.suite.vocab
    size = vocab.size * (model.cfg.d_model + vocab.n_units)
    limits.check_size("The embeddings", size, limits.STORED_VALUES, "Collect a sample instead.")
    tokens = torch.arange(vocab.first_item, vocab.size)
    embeddings = vocab.multi_hot(tokens) @ model.unit_embeddings.detach().cpu().float()
    fields = pd.DataFrame(vocab.decode(tokens).numpy(), columns=list(vocab.fields))
    meta = fields.drop(columns="kind").assign(item=np.arange(len(tokens)) // vocab.n_labels)
    values = as_matrix(embeddings, "The embeddings")
    clean = _copy_if_possible(model)
    clean = None if clean is None else clean.cpu()
    origin: dict[str, Any] = {"suite": model.suite, "measured_on": measured_on(model)}
    return Activations(values, meta, "input embeddings", model=clean, **origin)


def _count_tokens(batch: Batch, role: Roles) -> int:
    """From one row of each shape, so that a batch too large to collect is never built."""
    shapes = [batch.lengths, batch.answer_lengths]
    _, examples, repeats = np.unique(shapes, axis=1, return_index=True, return_counts=True)
    return int(batch[examples].mask(role).sum(1).numpy() @ repeats)


def _total_width(model: Transformer, batch: Batch, sites: Sequence[Site]) -> int:
    """Of those sites that `model` has. A stock model lacks the ones that a user has added."""
    model._refresh_hook_points()
    known = [site for site in sites if site.hook in model.hook_dict]
    example = capture(model, batch[0].tokens, [site.hook for site in known]) if known else {}
    return sum(flat(site, example[site.hook][0]).shape[1] for site in known)


def _copy_if_possible(model: Transformer) -> Transformer | None:
    try:
        return model.copy()
    except InputError:
        return None
