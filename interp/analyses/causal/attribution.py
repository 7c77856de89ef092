"""Direct logit attribution and the logit lens, exact in every variant."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.evaluation.intervals import UNBOUNDED
from interp.evaluation.provenance import with_provenance
from interp.evaluation.summary import summarize
from interp.model.blueprint import require_unchanged
from interp.model.hook_points import is_hooked
from interp.model.hooked_transformer.cache import ActivationCache
from interp.model.inputs import check_batch
from interp.model.running.capture import Captured, capture_chunks, widened
from interp.model.running.decoding import check_logits
from interp.model.transformer import Transformer
from interp.tasks import Batch
from interp.tasks.batch import check_has_steps

# What a decomposition reads, as far as the architecture has it.
_OUTPUTS = ("hook_embed", "hook_pos_embed", "attn.hook_z", "attn.hook_result", "hook_mlp_out")


def logit_attribution(model: Transformer, batch: Batch, *, seed: int = 0) -> pd.DataFrame:
    """Direct logit attribution: each component's part of the right value's logit.

    That is a logit difference, against the field's mean logit. The components sum to the whole:
    "bias" holds the norms' and the unembedding's biases, and "edits" appears when hooks have
    changed the residual stream itself. Layer norms are frozen at the scale that they had.

    Args:
        model: The model to explain.
        batch: Run under teacher forcing. Means are over its predicting positions.
        seed: The bootstrap's seed.

    Returns:
        `summarize`'s table for the metric "logit", with a line per `task`, `component` and `field`:
        each feature, and the label if the model has labels.

    Raises:
        InputError: If a part whose arithmetic this relies on was changed, or a logit is not finite.
    """
    parts_used = ["wiring", "attn", "ln1", "ln2", "ln_final", "unembed"]
    require_unchanged(model, "logit_attribution", parts_used)
    last_hook, readout, readout_bias = _readout(model)

    tables = []
    for rows, part, captured in _at_predicting(model, batch, [*direct_hooks(model), last_hook]):
        # Kept from the cache, so that what hooks changed is worked out once, in the logits.
        whole = captured.pop(last_hook) @ readout
        check_logits(model, whole + readout_bias)
        by_source = direct_logits(model, captured)
        by_component = _with_one_bias(by_source, readout_bias.expand_as(whole))
        by_component["edits"] = whole - sum(by_source.values())
        for order, (name, written) in enumerate(by_component.items()):
            if name in model.padding_heads:
                continue
            for field, logits, truth in _fields(model, part, written):
                above_mean = logits.gather(1, truth[:, None])[:, 0] - logits.mean(1)
                means = _row_means(rows, part, logit=above_mean)
                tables.append(means.assign(component=name, field=field, order=order))

    table = pd.concat(tables).sort_values(["order", "row"], kind="stable")
    if not _has_edits(model, table):
        table = table[table["component"] != "edits"]
    keys = ["task", "component", "field"]
    bounds = {"logit": UNBOUNDED}
    return summarize(with_provenance(table, model, batch), keys, "logit", bounds=bounds, seed=seed)


def logit_lens(model: Transformer, batch: Batch, *, seed: int = 0) -> pd.DataFrame:
    """The logit lens: what the model would answer if it wrote nothing more after each `site`.

    The residual stream still passes through every later norm, so these are exactly the logits with
    the later heads and MLPs zeroed.

    Args:
        model: The model to read.
        batch: Run under teacher forcing. Means are over its predicting positions.
        seed: The bootstrap's seed.

    Returns:
        `summarize`'s table for the metrics "accuracy" and "log_prob", with a line per `task`,
        `site` and `field`: each feature, and the label if the model has labels.

    Raises:
        InputError: If a norm or a block's wiring was changed, or a logit is not finite.
    """
    require_unchanged(model, "logit_lens", ["wiring", "ln1", "ln2", "ln_final"])
    dtype = torch.promote_types(model.cfg.dtype, torch.float32)
    clean = model.copy().to("cpu", dtype).requires_grad_(False)
    norms = [norm for block in clean.blocks for norm in block.norms_on_stream]
    sites = _stream_sites(model)

    tables = []
    for rows, part, captured in _at_predicting(model, batch, sites):
        for depth, site in enumerate(sites):
            stream = torch.nn.Sequential(*norms[depth:])(captured[site])
            logits = clean.unembed(clean._before_unembedding(stream))
            for field, scores, truth in _fields(model, part, check_logits(model, logits)):
                log_prob = scores.log_softmax(1).gather(1, truth[:, None])[:, 0]
                is_right = scores.argmax(1) == truth
                means = _row_means(rows, part, accuracy=is_right, log_prob=log_prob)
                tables.append(means.assign(site=site, field=field))
    table = pd.concat(tables).sort_index(kind="stable")
    return summarize(with_provenance(table, model, batch), ["task", "site", "field"], seed=seed)


def direct_hooks(model: Transformer) -> list[str]:
    """What `direct_logits` needs to have been captured."""
    norms = ["ln_final"] if model.cfg.norm == "pre" else ["ln1", "ln2"]
    endings = (*_OUTPUTS, *(f"{norm}.hook_scale" for norm in norms))
    return model.select_hooks(lambda name: name.endswith(endings))


def direct_logits(model: Transformer, captured: Captured) -> dict[str, Tensor]:
    """What each part adds to the logits, through the later norms at the scales that they had."""
    cache = ActivationCache(captured, model, has_batch_dim=False)
    W_U = _on_cpu(model.W_U)
    stack, labels = cache.get_full_resid_decomposition(
        expand_neurons=False, apply_ln=True, return_labels=True, project_output_onto=W_U
    )
    names = [re.sub(r"(\d+)_mlp_out", r"L\1MLP", label) for label in labels]
    return dict(zip(names, stack, strict=True))


def _readout(model: Transformer) -> tuple[str, Tensor, Tensor]:
    """The hook that the logits are an affine map of, and that map's matrix and bias."""
    W_U, b_U = _on_cpu(model.W_U), _on_cpu(model.b_U)
    if model.cfg.norm != "pre":
        return _stream_sites(model)[-1], W_U, b_U
    gain, bias = _on_cpu(model.ln_final.w), _on_cpu(model.ln_final.b)
    return "ln_final.hook_normalized", gain[:, None] * W_U, b_U + bias @ W_U


def _with_one_bias(by_source: dict[str, Tensor], readout_bias: Tensor) -> dict[str, Tensor]:
    """All biases as one component, in the place of the last norm's, or first if there is none."""
    by_component = {"bias": readout_bias}
    for name, logits in by_source.items():
        if name.endswith("_bias"):
            by_component["bias"] = by_component.pop("bias") + logits
        else:
            by_component[name] = logits
    return by_component


def _has_edits(model: Transformer, table: pd.DataFrame) -> bool:
    """Whether what the components leave of the logits is more than rounding."""
    sizes = table["logit"].abs()
    rounding = max(1e-3, 4 * torch.finfo(model.cfg.dtype).eps) * sizes.max()
    return is_hooked(model) and sizes[table["component"] == "edits"].max() > rounding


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
) -> Iterator[tuple[np.ndarray, Batch, Captured]]:
    check_batch(model, batch)
    check_has_steps(batch)
    for rows, part, captured in capture_chunks(model, batch, hooks):
        mask = torch.from_numpy(part.layout.has_step)
        yield rows, part, {name: activation[mask] for name, activation in captured.items()}


def _fields(
    model: Transformer, part: Batch, logits: Float[Tensor, "token d_out"]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each field's name, logits and true values, at the predicting positions."""
    mask = part.layout.has_step
    left_out = ["kind"] if model.architecture.has_labels else ["kind", "label"]
    for field, scores in part.suite.split_logits(logits).items():
        if field not in left_out:
            yield field, scores, torch.from_numpy(part.layout[f"next_{field}"][mask])


def _row_means(rows: np.ndarray, part: Batch, **by_token: Tensor) -> pd.DataFrame:
    """NaN for an empty answer."""
    row_of_token = np.nonzero(part.layout.has_step)[0]
    counts = np.bincount(row_of_token, minlength=len(part))
    divisors = np.where(counts > 0, counts, np.nan)
    means = {
        name: np.bincount(row_of_token, scores.double().numpy(), len(part)) / divisors
        for name, scores in by_token.items()
    }
    return part.rows.set_axis(pd.Index(rows, name="row")).assign(**means)
