"""Where the logits come from: direct attribution and the logit lens, exact in every variant."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.evaluation import summarize
from interp.evaluation.intervals import UNBOUNDED
from interp.evaluation.scores import with_conditions
from interp.execution.decoding import check_logits
from interp.execution.recording import Recorded, record_chunks, widened
from interp.model import ActivationCache, Transformer
from interp.network.network import require_stock
from interp.network.points import is_hooked
from interp.tasks import Batch

# What a decomposition reads, as far as the architecture has it.
_WRITTEN = ("hook_embed", "hook_pos_embed", "attn.hook_z", "hook_attn_out", "hook_mlp_out")


def logit_attribution(model: Transformer, batch: Batch, *, seed: int = 0) -> pd.DataFrame:
    """Each component's direct part of the right value's logit, less the field's mean logit.

    The components sum to the whole: "bias" holds the norms' and the unembedding's biases, and
    "edits" appears when hooks have changed the stream itself. Norms keep the scale that they had.

    Args:
        model: The model to explain.
        batch: Teacher-forced. Means are over its predicting positions.
        seed: The bootstrap's seed.

    Returns:
        `summarize`'s table for the metric "logit", with a line per `task`, `component` and `field`:
        each feature, and the label if the model has labels.

    Raises:
        InputError: If a part whose arithmetic this relies on was changed, or a logit is not finite.
    """
    parts_used = ["wiring", "attn", "ln1", "ln2", "ln_final", "unembed"]
    require_stock(model, "logit_attribution", parts_used)
    has_final_norm = model.cfg.norm == "pre"
    norms = ["ln_final"] if has_final_norm else ["ln1", "ln2"]
    endings = (*_WRITTEN, *(f"{norm}.hook_scale" for norm in norms))
    hooks = model.select_hooks(lambda name: name.endswith(endings))
    hooks.append(_stream_sites(model)[-1])
    W_U, b_U = _on_cpu(model.W_U), _on_cpu(model.b_U)
    # The hook that the logits are a linear map of, and that map.
    last, readout = hooks[-1], W_U
    if has_final_norm:
        last, readout = "ln_final.hook_normalized", _on_cpu(model.ln_final.w)[:, None] * W_U
        b_U = b_U + _on_cpu(model.ln_final.b) @ W_U

    tables = []
    for rows, part, recorded in _at_predicting(model, batch, [*hooks, last]):
        cache = ActivationCache(recorded, model, has_batch_dim=False)
        stack, labels = cache.get_full_resid_decomposition(
            expand_neurons=False, apply_ln=True, return_labels=True, project_output_onto=W_U
        )
        parts = {"bias": b_U.expand_as(stack[0])}
        for label, logits in zip(labels, stack, strict=True):
            name = "bias" if label.endswith("_bias") else label
            name = f"L{name.split('_')[0]}MLP" if name.endswith("_mlp_out") else name
            parts[name] = parts.pop(name, 0) + logits
        check_logits(model, stack.sum(0) + b_U)
        parts["edits"] = parts.pop("edits", 0) + recorded[last] @ readout - stack.sum(0)
        for name in parts.keys() - model.padding_heads:
            order = list(parts).index(name)
            for field, logits, truth in _fields(model, part, parts[name]):
                value = logits.gather(1, truth[:, None])[:, 0] - logits.mean(1)
                tables.append(
                    _row_means(rows, part, logit=value).assign(
                        component=name, field=field, order=order
                    )
                )

    table = pd.concat(tables).sort_values(["order", "row"], kind="stable")
    is_edit, size = table["component"] == "edits", table["logit"].abs()
    rounding = max(1e-3, 4 * torch.finfo(model.cfg.dtype).eps) * size.max()
    is_edited = is_hooked(model) and size[is_edit].max() > rounding
    table = table if is_edited else table[~is_edit]
    table, keys = with_conditions(table, model), ["task", "component", "field"]
    return summarize(table, keys, "logit", bounds={"logit": UNBOUNDED}, seed=seed)


def logit_lens(model: Transformer, batch: Batch, *, seed: int = 0) -> pd.DataFrame:
    """What the model would answer if it wrote nothing more after each `site`.

    The stream still passes through every later norm, so these are exactly the logits with the
    later heads and MLPs zeroed.

    Args:
        model: The model to read.
        batch: Teacher-forced. Means are over its predicting positions.
        seed: The bootstrap's seed.

    Returns:
        `summarize`'s table for the metrics "accuracy" and "log_prob", with a line per `task`,
        `site` and `field`: each feature, and the label if the model has labels.

    Raises:
        InputError: If a norm or a block's wiring was changed, or a logit is not finite.
    """
    require_stock(model, "logit_lens", ["wiring", "ln1", "ln2", "ln_final"])
    dtype = torch.promote_types(model.cfg.dtype, torch.float32)
    clean = model.copy().to("cpu", dtype).requires_grad_(False)
    norms = [norm for block in clean.blocks for norm in block.norms_on_stream]
    sites = _stream_sites(model)

    tables = []
    for rows, part, recorded in _at_predicting(model, batch, sites):
        for depth, site in enumerate(sites):
            stream = torch.nn.Sequential(*norms[depth:])(recorded[site])
            logits = clean.unembed(clean.before_unembedding(stream))
            for field, scores, truth in _fields(model, part, check_logits(model, logits)):
                log_prob = scores.log_softmax(1).gather(1, truth[:, None])[:, 0]
                is_right = scores.argmax(1) == truth
                means = _row_means(rows, part, accuracy=is_right, log_prob=log_prob)
                tables.append(means.assign(site=site, field=field))
    table = pd.concat(tables).sort_index(kind="stable")
    return summarize(with_conditions(table, model), ["task", "site", "field"], seed=seed)


def _stream_sites(model: Transformer) -> list[str]:
    """The stream at the start, and after each sublayer."""
    ends = ["post"] if model.cfg.attn_only else ["mid", "post"]
    layers = range(model.cfg.n_layers)
    after = [f"blocks.{layer}.hook_resid_{end}" for layer in layers for end in ends]
    return ["blocks.0.hook_resid_pre", *after]


def _on_cpu(weight: Tensor) -> Tensor:
    return widened(weight.detach().cpu())


def _at_predicting(
    model: Transformer, batch: Batch, hooks: list[str]
) -> Iterator[tuple[np.ndarray, Batch, Recorded]]:
    for rows, part, recorded in record_chunks(model, batch, hooks):
        mask = part.mask("predicting")
        yield rows, part, {name: activation[mask] for name, activation in recorded.items()}


def _fields(
    model: Transformer, part: Batch, logits: Float[Tensor, "token d_out"]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each field's name, logits and true values, at the predicting positions."""
    mask = part.layout.mask("predicting")
    left_out = ["kind"] if model.architecture.has_labels else ["kind", "label"]
    for field, scores in part.suite.split_logits(logits).items():
        if field not in left_out:
            yield field, scores, torch.from_numpy(part.layout[f"next_{field}"][mask])


def _row_means(rows: np.ndarray, part: Batch, **by_token: Tensor) -> pd.DataFrame:
    owner = np.repeat(np.arange(len(part)), part.lengths)
    means = {
        name: np.bincount(owner, each.double().numpy()) / part.lengths
        for name, each in by_token.items()
    }
    return part.rows.set_axis(pd.Index(rows, name="row")).assign(**means)
