"""What the code below `Transformer` may take for granted about it."""

from collections.abc import Sequence

from torch import nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule

from interp.errors import InputError, check_type
from interp.model.architecture import Architecture
from interp.model.config import Config
from interp.tasks import Batch, Suite
from interp.tasks.batch import check_compatible
from interp.tasks.rules import check_rules

USER_HOOKS = "your own hooks"


class Network(HookedRootModule):
    """`Transformer`'s attributes, for the files that it imports and that so cannot import it."""

    suite: Suite
    architecture: Architecture
    cfg: Config
    hook_dict: dict[str, HookPoint]
    mod_dict: dict[str, nn.Module]


def check_model(model: Network) -> None:
    check_type(model, nn.Module, "a model from interp.load")
    check_rules(model.suite, model.rules)


def check_batch(model: Network, batch: Batch) -> None:
    check_model(model)
    check_type(batch, Batch, "a batch from model.suite.sample")
    check_compatible(batch, model.suite)


def require_unchanged(model: Network, purpose: str, parts: Sequence[str]) -> None:
    """Refuse work that takes the stock code for granted in some `parts`, if that has changed.

    A part is "embed", "pos_embed", "attn", "mlp", "ln1", "ln2", "ln_final", "unembed", or
    "wiring": the model's and the blocks' own forward, which joins the others.
    """
    for change in model.changes():
        names = change.part.split(".")  # the model's own code has no name
        path = [name for name in names if name not in ("", "blocks") and not name.isdigit()]
        if change.code and (path[0] if path else "wiring") in parts:
            raise InputError(
                f"{purpose} holds only for the stock layers, and {change}. Ablation, patching and "
                "interp.collect run the model as it is."
            )
