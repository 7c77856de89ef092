"""Where the logits come from: direct attribution and the logit lens, both exact under post-norm."""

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

_SUBLAYER_HOOKS = (
    "attn.hook_z",
    "hook_attn_out",
    "ln1.hook_scale",
    "hook_mlp_out",
    "ln2.hook_scale",
)


def logit_attribution(model: Transformer, batch: Batch, *, seed: int = 0) -> pd.DataFrame:
    """Each component's direct part of the right value's logit, less the field's mean logit.

    A line per task, `component` and `field` (each feature, and the label), over the predicting
    positions. The components sum to the whole: "bias" holds the norms' and the unembedding's
    biases, and "edits" appears when hooks have changed the stream itself.
    """
    require_stock(model, "logit_attribution", ["wiring", "attn", "ln1", "ln2", "unembed"])
    layers = range(model.cfg.n_layers)
    hooks = [f"blocks.{layer}.{hook}" for layer in layers for hook in _SUBLAYER_HOOKS]
    hooks += ["hook_embed", "hook_pos_embed", f"blocks.{layers[-1]}.hook_resid_post"]
    W_U, b_U = widened(model.W_U.detach().cpu()), widened(model.b_U.detach().cpu())

    tables = []
    for rows, part, recorded in _at_predicting(model, batch, hooks):
        cache = ActivationCache(recorded, model, has_batch_dim=False)
        stack, labels = cache.get_full_resid_decomposition(
            expand_neurons=False, return_labels=True, project_output_onto=W_U
        )
        parts = {"bias": b_U.expand_as(stack[0])}
        for label, logits in zip(labels, stack, strict=True):
            name = "bias" if label.endswith("_bias") else label
            name = f"L{name.split('_')[0]}MLP" if name.endswith("_mlp_out") else name
            parts[name] = parts.pop(name, 0) + logits
        check_logits(model, stack.sum(0) + b_U)
        parts["edits"] = parts.pop("edits", 0) + recorded[hooks[-1]] @ W_U - stack.sum(0)
        for name in parts.keys() - model.padding_heads:
            order = list(parts).index(name)
            for field, logits, truth in _fields(part, parts[name]):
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
    later heads and MLPs zeroed. A line per task, site, `field` and metric (accuracy, log_prob).
    """
    require_stock(model, "logit_lens", ["wiring", "ln1", "ln2"])
    dtype = torch.promote_types(model.cfg.dtype, torch.float32)
    clean = model.copy().to("cpu", dtype).requires_grad_(False)
    norms = [norm for block in clean.blocks for norm in (block.ln1, block.ln2)]
    sites = ["blocks.0.hook_resid_pre"]
    sites += [
        f"blocks.{i}.hook_resid_{end}" for i in range(model.cfg.n_layers) for end in ("mid", "post")
    ]

    tables = []
    for rows, part, recorded in _at_predicting(model, batch, sites):
        for depth, site in enumerate(sites):
            logits = clean.unembed(torch.nn.Sequential(*norms[depth:])(recorded[site]))
            for field, own, truth in _fields(part, check_logits(model, logits)):
                log_prob = own.log_softmax(1).gather(1, truth[:, None])[:, 0]
                means = _row_means(rows, part, accuracy=own.argmax(1) == truth, log_prob=log_prob)
                tables.append(means.assign(site=site, field=field))
    table = pd.concat(tables).sort_index(kind="stable")
    return summarize(with_conditions(table, model), ["task", "site", "field"], seed=seed)


def _at_predicting(
    model: Transformer, batch: Batch, hooks: list[str]
) -> Iterator[tuple[np.ndarray, Batch, Recorded]]:
    for rows, part, recorded in record_chunks(model, batch, hooks):
        mask = part.mask("predicting")
        yield rows, part, {name: activation[mask] for name, activation in recorded.items()}


def _fields(
    part: Batch, logits: Float[Tensor, "token d_out"]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each field's name, logits and true values, at the predicting positions."""
    mask = part.layout.mask("predicting")
    for field, own in part.suite.split_logits(logits).items():
        if field != "kind":
            yield field, own, torch.from_numpy(part.layout[f"next_{field}"][mask])


def _row_means(rows: np.ndarray, part: Batch, **by_token: Tensor) -> pd.DataFrame:
    owner = np.repeat(np.arange(len(part)), part.lengths)
    means = {
        name: np.bincount(owner, each.double().numpy()) / part.lengths
        for name, each in by_token.items()
    }
    return part.rows.set_axis(pd.Index(rows, name="row")).assign(**means)
