"""The model that users hold: the network, with the surface of HookedTransformer."""

from typing import Any, Self

import torch

from interp.model import copying, generation, uniform
from interp.model.hookable import Hookable
from interp.model.inapplicable import Inapplicable
from interp.model.token_helpers import TokenHelpers
from interp.model.weights import Weights


class Transformer(Hookable, TokenHelpers, Weights, Inapplicable):
    """An untrained model. `interp.load` and `training.train` return trained ones.

    Args:
        suite: The items and tasks. By default, the paper's six tasks.
        architecture: By default, the paper's [1,4].
        seed: For the weights.

    Examples:
        >>> from interp import Architecture, Suite
        >>> model = Transformer(Suite(), Architecture(heads=[1, 4]), seed=0)
        >>> logits, cache = model.run_with_cache(model.suite.sample(1, length=5).tokens)
        >>> cache["pattern", 1].shape
        torch.Size([6, 4, 14, 14])
    """

    generate = generation.generate

    def copy(self) -> Self:
        """This model as it is, with its own weights, and no hooks or interventions.

        The copy keeps replaced and patched modules, and which weights are frozen.

        Raises:
            InputError: If a patch would go on using this model's modules from inside the copy.
        """
        return copying.copy_without_hooks(self)

    def with_uniform_heads(self) -> Self:
        """A copy with the same logits, zero-padded to the largest head count and head size.

        `padding_heads` lists the heads that were added. They attend to nothing. Each layer
        keeps its own `attn.attn_scale`, so divide `q @ k` by that and not by `sqrt(cfg.d_head)`.

        Raises:
            InputError: If the model has hooks, or its attention is not the stock one.
        """
        return uniform.with_uniform_heads(self)

    def to(self, *args: Any, print_details: bool = False, **kwargs: Any) -> Self:
        """Move the model, or change its dtype.

        Args:
            *args: As for `nn.Module.to`.
            print_details: Accepted for HookedTransformer's sake. Nothing is printed.
            **kwargs: As for `nn.Module.to`, or HookedTransformer's `device_or_dtype`.

        Returns:
            This model.
        """
        if "device_or_dtype" in kwargs:
            args = (kwargs.pop("device_or_dtype"), *args)
        return super().to(*args, **kwargs)

    def mps(self) -> Self:
        """Move the model to Apple's GPU."""
        return self.to(torch.device("mps"))

    def move_model_modules_to_device(self) -> None:
        """Move every module to `cfg.device`."""
        self.to(self.cfg.device)
