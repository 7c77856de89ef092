"""Try each repair of each head, and rank them."""

from collections.abc import Sequence

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp.analyses.explain.one_row import RowRunner, has_stock_code, score_prediction
from interp.analyses.explain.repairs import Repair, Step, attention_repairs, restore_repair
from interp.errors import InputError, check_type
from interp.model.hook_points import editing, is_hooked
from interp.model.running.capture import capture
from interp.model.sites import Site, heads
from interp.model.transformer import Transformer

_REPAIR_COLUMNS = ["head", "repair", "uses_answer", "predicted", "right", "probability", "mends"]


def check_healthy(model: Transformer, healthy: Transformer) -> None:
    check_type(healthy, Transformer, "a model as healthy")
    is_alike = (healthy.suite, healthy.architecture) == (model.suite, model.architecture)
    if not is_alike or heads(healthy) != heads(model):
        raise InputError(
            "The healthy model has another suite or architecture. Pass this model as it was before "
            "it was changed."
        )
    if not (has_stock_code(model) and has_stock_code(healthy)):
        raise InputError("Heads are restored only in models of stock layers. Leave healthy out.")


def healthy_copy(model: Transformer, healthy: Transformer | None) -> Transformer | None:
    """The model to compare with, without hooks: by default this one, if it has any."""
    if healthy is None and is_hooked(model) and has_stock_code(model):
        healthy = model
    return None if healthy is None else healthy.copy()


def is_right_in(healthy: Transformer, step: Step) -> bool:
    logits = healthy(step.tokens[None])[0, -1].cpu()
    return bool(score_prediction(healthy, logits, step.wanted_token)["right"])


def list_repairs(
    runner: RowRunner, step: Step, sites: Sequence[Site], healthy: Transformer | None
) -> list[Repair]:
    restores = [] if healthy is None else _restore_repairs(runner, step, sites, healthy)
    return [*restores, *(repair for site in sites for repair in attention_repairs(site, step))]


def try_repairs(runner: RowRunner, repairs: Sequence[Repair], confidence: float) -> pd.DataFrame:
    """Those that mend come first: "restore", then those without the answer, then the rest."""
    lines = []
    for repair in repairs:
        with repair.on(runner.model):
            logits = runner.logits()[repair.step.pos]
        line = {"head": repair.head, "repair": repair.name, "uses_answer": repair.uses_answer}
        lines.append(line | score_prediction(runner.model, logits, repair.step.wanted_token))
    table = pd.DataFrame(lines, columns=_REPAIR_COLUMNS)
    table = table.astype({"uses_answer": bool, "right": bool, "probability": float})
    table["mends"] = table["right"] & (table["probability"] >= confidence)
    unaided = table["mends"] & ~table["uses_answer"]
    ranked = table.assign(unaided=unaided, restored=unaided & (table["repair"] == "restore"))
    keys = ["restored", "unaided", "mends", "probability"]
    return ranked.sort_values(keys, ascending=False, ignore_index=True)[_REPAIR_COLUMNS]


def _restore_repairs(
    runner: RowRunner, step: Step, sites: Sequence[Site], healthy: Transformer
) -> list[Repair]:
    layers = dict.fromkeys(site.layer for site in sites)
    lost = {layer: _missing_head_outputs(runner, step, layer, healthy) for layer in layers}
    return [restore_repair(site, step, lost[site.layer][:, site.head]) for site in sites]


def _missing_head_outputs(
    runner: RowRunner, step: Step, layer: int, healthy: Transformer
) -> Float[Tensor, "key head d_model"]:
    """What the healthy heads would write, less what the model's heads do write.

    Both read the model's own stream, so restoring one head cannot undo an earlier head's fault.
    """
    stream, z = f"blocks.{layer}.hook_resid_pre", f"blocks.{layer}.attn.hook_z"
    result = f"blocks.{layer}.attn.hook_result"
    seen = runner.capture([stream, result if runner.model.cfg.use_attn_result else z], step)
    written = seen[result] if result in seen else runner.model.blocks[layer].attn.results(seen[z])
    with editing(healthy, {stream: lambda replaced, _: seen[stream][None].to(replaced)}):
        healthy_z = capture(healthy, step.tokens[None], [z])[z][0].cpu()
    return healthy.blocks[layer].attn.results(healthy_z) - written
