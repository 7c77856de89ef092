"""QK and OV circuits as tables: what each value of a query and of a key adds."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import torch

from interp import limits
from interp.analyses.attention.table_fit import (
    HeadTables,
    fit_tables,
    logits_explained,
    scores_explained,
)
from interp.analyses.attention.terms import Terms
from interp.errors import InputError, check_choice, check_choices, is_collection
from interp.evaluation.provenance import with_provenance
from interp.model.blueprint import require_unchanged
from interp.model.hook_points import is_hooked
from interp.model.inputs import check_batch
from interp.model.parameters import check_scores_are_dot_products
from interp.model.running.capture import widened
from interp.model.sites import heads
from interp.model.transformer import Transformer
from interp.tasks import Batch, Roles, Selection, Where

_FITTED_SHARE = 0.75
_PARTS_READ = {
    "scores": ["wiring", "attn"],
    "logits": ["wiring", "attn", "ln1", "ln2", "ln_final", "unembed"],
}


def attention_tables(
    model: Transformer,
    batch: Batch | None = None,
    layer: int = 0,
    *,
    of: str = "scores",
    interactions: Iterable[Sequence[str]] = (),
    role: Roles = "predicting",
    where: Where = None,
    seed: int = 0,
) -> pd.DataFrame:
    """A head's QK or OV circuit: what each value of a token adds to its scores, or to the logits.

    A token has one value in each of its fields: every feature, "label", and "kind" (a task, "eos"
    or "item"). A head's score for two tokens is the sum of the lines for their values. For layer 0
    that is exact and needs no batch, except under pre-norm. With a batch, each head's queries, keys
    and values are fitted as such sums, per task, on three quarters of the sequences, and checked on
    the rest. Length scaling and ALiBi apply to the sum, as they do in the model.

    Args:
        model: The model to read.
        batch: What to fit on, under any hooks and interventions. A few hundred sequences will do.
        layer: Whose heads to read. The last is -1.
        of: "scores", or "logits": what a key's value adds to each logit when it has all of the
            head's attention. That is the direct path, through the later norms at their mean gain,
            and less each field's mean logit.
        interactions: Groups of fields, such as [("shape", "label")], whose combinations get lines
            of their own, for what the fields do not add separately.
        role: The queries to fit and to check on.
        where: Only the queries that pass a test of their columns, or are true in booleans.
        seed: Decides which sequences are held out.

    Returns:
        A line per `head`, `query_field`, `query_value`, `key_field` and `key_value`, with its
        `score`. For "logits", `output_field`, `output_value` and `logit` replace the query's
        columns and the score. With a batch there are lines per `task` and `key_segment` ("prompt"
        or "answer"), and none for a value that did not occur. `explained` is the head's held-out
        R squared: of its scores about each query's mean, or of what it adds to the logits, given
        its real attention. It is NaN if those do not vary, or if no row of the task was held out.

    Raises:
        InputError: If a batch is needed and missing, for scores under RoPE or label gaps, if the
            tables would be too large, or if you changed a part of the model that they rely on.

    Examples:
        >>> import interp
        >>> model = interp.load("six-task")
        >>> batch = model.suite.sample(40, 20, task="sort_shape")
        >>> bool(attention_tables(model, batch, layer=1)["explained"].min() > 0.9)
        True
    """
    check_choice("of", of, _PARTS_READ)
    heads(model)  # refuses a language model
    check_choice("layer", layer, range(-model.cfg.n_layers, model.cfg.n_layers))
    layer %= model.cfg.n_layers
    groups = _checked_interactions(model, interactions)
    if of == "scores" and model.architecture.encoding == "rope":
        raise InputError(
            "Under RoPE, what two values add to a score depends on their distance, so no one table "
            "holds it. Use score_heads or attention_maps, or pass of='logits'."
        )
    if of == "scores":
        check_scores_are_dot_products(model.cfg, "attention_tables")
    if batch is None:
        if layer or groups or of != "scores" or model.cfg.norm == "pre":
            raise InputError(
                "Only layer 0's scores follow from the weights alone, and not under pre-norm. "
                "Pass a batch to fit on: attention_tables(model, model.suite.sample(200, 10))."
            )
        if is_hooked(model):
            raise InputError(
                "Tables from the weights would ignore this model's hooks and interventions. Pass a "
                "batch to fit on under them, or model.copy() to do without."
            )
        return with_provenance(_from_weights(model), model)
    check_batch(model, batch)
    require_unchanged(model, "attention_tables", _PARTS_READ[of])
    _check_size(model, batch, layer, groups)

    queries = Selection.in_batch(batch, role, where)
    has_query = batch.mask(role, where).any(1).numpy()
    is_fitted = np.isin(batch.sequence, batch.split(_FITTED_SHARE, seed)[0].sequence)
    share_explained = scores_explained if of == "scores" else logits_explained
    parts = []
    for task in np.unique(batch.task):
        name = model.suite.task_names[task]
        fitted, held_out = (batch.task == task) & is_fitted, (batch.task == task) & ~is_fitted
        if not has_query[fitted].any():
            raise InputError(
                f"Task {name!r} has no {queries.describe(['query'])} to fit on. Add rows."
            )
        tables = fit_tables(model, batch[fitted], layer, groups, queries.of_rows(fitted))
        shares = np.full(len(tables.heads), np.nan)
        if has_query[held_out].any():
            shares = share_explained(
                tables, model, batch[held_out], layer, queries.of_rows(held_out)
            )
        lines = _score_lines(tables) if of == "scores" else _logit_lines(tables)
        lines.insert(0, "task", name)
        parts.append(lines.join(pd.Series(shares, tables.heads, name="explained"), on="head"))
    return with_provenance(pd.concat(parts, ignore_index=True), model, batch)


def _checked_interactions(
    model: Transformer, interactions: Iterable[Sequence[str]]
) -> tuple[tuple[str, ...], ...]:
    fields = [*model.suite.feature_names, "label"]
    groups = []
    for group in interactions:
        if not is_collection(group) or len(set(group)) < 2:
            raise InputError(
                f"An interaction is two or more fields, not {group!r}. "
                f"Write interactions=[{tuple(fields[-2:])}]."
            )
        groups.append(tuple(sorted(check_choices("field", group, fields), key=fields.index)))
    return tuple(dict.fromkeys(groups))


def _check_size(
    model: Transformer, batch: Batch, layer: int, interactions: tuple[tuple[str, ...], ...]
) -> None:
    cells = 2 * len(Terms(model.suite, interactions)) ** 2
    size = 9 * cells * model.architecture.heads[layer] * len(np.unique(batch.task))
    remedy = "Use fewer tasks or smaller interactions."
    limits.check_size("The tables", size, limits.STORED_VALUES, remedy)


def _score_lines(tables: HeadTables) -> pd.DataFrame:
    queries = tables.query_terms.names[tables.query_was_seen].add_prefix("query_")
    keys = tables.key_terms.names[tables.key_was_seen].add_prefix("key_")
    scores = tables.scores[:, tables.query_was_seen][:, :, tables.key_was_seen]
    return _crossed(tables.heads, queries, keys).assign(score=scores.ravel())


def _logit_lines(tables: HeadTables) -> pd.DataFrame:
    keys = tables.key_terms.names[tables.key_was_seen].add_prefix("key_")
    outputs = Terms(tables.key_terms.suite).names.add_prefix("output_")
    logits = tables.logits[:, tables.key_was_seen]
    return _crossed(tables.heads, keys, outputs).assign(logit=logits.ravel())


def _crossed(head_names: list[str], rows: pd.DataFrame, columns: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({"head": head_names}).merge(rows, how="cross").merge(columns, how="cross")


@torch.no_grad()
def _from_weights(model: Transformer) -> pd.DataFrame:
    """An embedding is a sum over the token's values, so layer 0's scores are one too."""
    require_unchanged(model, "attention_tables", ["wiring", "embed", "pos_embed", "attn"])
    attn = model.blocks[0].attn
    unit_embeddings = widened(model.unit_embeddings)
    names = [name for name in heads(model) if name.startswith("L0H")]
    size = 6 * len(names) * len(unit_embeddings) ** 2
    limits.check_size("The tables", size, limits.STORED_VALUES, "Use blocks[0].attn.QK.")
    queries = unit_embeddings @ widened(attn.W_Q)
    keys = unit_embeddings @ widened(attn.W_K)
    scores = queries @ keys.mT / attn.attn_scale
    if not scores.isfinite().all():
        raise InputError("Layer 0's scores hold NaN or infinity. Check the model's weights.")

    values = Terms(model.suite).names
    table = _crossed(names, values.add_prefix("query_"), values.add_prefix("key_"))
    return table.assign(score=scores[: len(names)].flatten().cpu().numpy())
