"""The model. Whatever `forward` computes is what the library scores, trains, copies and saves."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from interp.errors import InputError, check_choice
from interp.model import copying, inputs, sites
from interp.model.architecture import Architecture
from interp.model.blueprint import Blueprint, Change, built_in
from interp.model.config import make_config
from interp.model.embedding import Embed, FourierPosEmbed, FourierUnembed, PosEmbed, Unembed
from interp.model.history import PastRun
from interp.model.hook_points import EditPoint, attached_edits, has_user_hooks, reaching
from interp.model.hooked_transformer.generation import GenerationMixin
from interp.model.hooked_transformer.hooks import HooksMixin
from interp.model.hooked_transformer.refusals import RefusalsMixin
from interp.model.hooked_transformer.tokens import TokensMixin
from interp.model.hooked_transformer.weights import WeightsMixin
from interp.model.inputs import Input
from interp.model.layers import Block, LayerNorm
from interp.model.loss import loss_weights, token_losses
from interp.model.parameters import read_only
from interp.model.passes import Pass, current_pass, running
from interp.model.user_hooks import name_user_hooks, watching
from interp.seeds import torch_stream
from interp.tasks import Suite
from interp.tasks.rules import rule_checksums


class Output(NamedTuple):
    logits: Float[Tensor, "batch pos d_out"]
    loss: Tensor


@built_in(settings=["architecture"], may_differ=("__init__", "loss_fn", "copy", "to", "mps"))
class Transformer(HooksMixin, GenerationMixin, TokensMixin, WeightsMixin, RefusalsMixin):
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

    pos_embed: PosEmbed | FourierPosEmbed
    unembed: Unembed | FourierUnembed
    # Only a constructed model has this: what each of its heads and MLPs does.
    roles: dict[str, str]

    def __init__(
        self, suite: Suite | None = None, architecture: Architecture | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        self.architecture = architecture = architecture or Architecture()
        self.suite = architecture.fit(suite or Suite())
        self.cfg = cfg = make_config(self.suite, architecture)
        self.padding_heads: list[str] = []
        # The hooks and interventions that these weights were trained or saved under, in words.
        self.made_under = ""
        # The runs that these weights have been through, the earliest first.
        self.history: tuple[PastRun, ...] = ()
        # For a shipped model, the name that stands for it while nothing in it has changed.
        self.shipped_as = ""

        vocab, rng = self.suite.vocab, torch_stream(seed, "weights")
        architecture.check_size(self.suite)
        self.embed = Embed(vocab, cfg.d_model, rng)
        self.hook_embed = EditPoint()
        is_fourier = architecture.label_basis == "fourier"
        if architecture.has_labels:
            self.pos_embed = (
                FourierPosEmbed(vocab, cfg.d_model, rng)
                if is_fourier
                else PosEmbed(vocab, cfg.d_model, rng, architecture.encoding == "sinusoidal")
            )
            self.hook_pos_embed = EditPoint()
        blocks = [Block(cfg, n_heads, architecture.length_scaling, rng) for n_heads in cfg.heads]
        self.blocks: Any = nn.ModuleList(blocks)
        if cfg.norm == "pre":
            self.ln_final = LayerNorm(cfg)
        self.unembed = (FourierUnembed if is_fourier else Unembed)(vocab, cfg.d_model, rng)
        self.setup()
        self.blueprint = Blueprint(self)

    def forward(
        self,
        input: Input,
        return_type: str | None = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        start_at_layer: int | None = None,
        tokens: Int[Tensor, "batch pos"] | None = None,
        shortformer_pos_embed: None = None,
        attention_mask: Tensor | None = None,
        stop_at_layer: int | None = None,
        past_kv_cache: None = None,
    ) -> Any:
        """As in HookedTransformer, for token ids, a `Batch` or text.

        The logits are [batch, pos, cfg.d_vocab_out]. There is no BOS token, left padding or
        `past_kv_cache`, so asking for one is an error. With `start_at_layer`, a loss or a role
        needs `tokens` too.
        """
        self.check_config()
        check_choice("return_type", return_type, ["logits", "loss", "both", None])
        for layer in (start_at_layer, stop_at_layer):
            check_choice("layer", layer, [None, *range(-len(self.blocks), len(self.blocks) + 1)])
        inputs.check_text_options(input, prepend_bos, padding_side)
        if shortformer_pos_embed is not None or past_kv_cache is not None:
            raise InputError(
                "This model has no shortformer embedding, and takes no past_kv_cache. "
                "model.generate keeps a key-value cache of its own."
            )
        if start_at_layer is None:
            resid, forward_pass = None, inputs.pass_over_tokens(self, input, attention_mask)
        else:
            resid, forward_pass = inputs.pass_over_stream(self, input, tokens, attention_mask)

        # A patch's source runs only under the hooks that write, so those must be told apart.
        edits = (edit for point in self.hook_dict.values() for edit in getattr(point, "edits", ()))
        with watching(self) if any(edit.runner for edit in edits) else nullcontext():
            resid = self._run(forward_pass, resid, slice(start_at_layer, stop_at_layer))
        if stop_at_layer is not None:
            return resid
        if return_type is None:
            return None
        logits = self.unembed(resid)
        if return_type == "logits":
            return logits
        targets = inputs.without_hidden(forward_pass.known_tokens, forward_pass.attention_mask)
        loss = self.loss_fn(logits, targets, per_token=loss_per_token)
        return loss if return_type == "loss" else Output(logits, loss)

    def _run(
        self,
        forward_pass: Pass,
        resid: Float[Tensor, "batch pos d_model"] | None = None,
        layers: slice = slice(None),
    ) -> Float[Tensor, "batch pos d_model"]:
        """The stream after `layers`, for a pass whose tokens have been checked.

        If `layers` has no end, this is what the unembedding reads, so any final norm is applied.
        """
        points = self._points_in(layers, with_embeddings=resid is None)
        with running(forward_pass), reaching(points):
            if resid is None:
                tokens = forward_pass.known_tokens
                if forward_pass.kv_cache is not None:
                    tokens = tokens.gather(1, forward_pass.kv_cache.positions)
                resid = self.hook_embed(self.embed(tokens))
                if self.architecture.has_labels:
                    resid = resid + self.hook_pos_embed(self.pos_embed(tokens))
            for block in list(self.blocks)[layers]:
                resid = block(resid, forward_pass)
            return self._before_unembedding(resid) if layers.stop is None else resid

    def _before_unembedding(
        self, resid: Float[Tensor, "*shape d_model"]
    ) -> Float[Tensor, "*shape d_model"]:
        """The last block's stream, through the final norm if there is one."""
        return self.ln_final(resid) if self.cfg.norm == "pre" else resid

    def loss_fn(
        self,
        logits: Float[Tensor, "batch pos d_out"],
        tokens: Int[Tensor, "batch pos"],
        attention_mask: Tensor | None = None,
        per_token: bool = False,
    ) -> Tensor:
        """As in HookedTransformer, but only the predictions after the first EOS are scored.

        A row's items share a weight of one, and its task token and its EOS have one each.
        """
        tokens = tokens.to(logits.device)
        tokens = inputs.without_hidden(tokens, inputs.check_attention_mask(attention_mask, tokens))
        weights = loss_weights(self.suite.vocab, tokens)
        losses = token_losses(self.suite.vocab, logits[:, :-1], tokens[:, 1:])
        return losses * (weights > 0) if per_token else (losses * weights).sum()

    def copy(self) -> Self:
        """This model as it is, with its own weights, and no hooks or interventions.

        The copy keeps replaced and patched modules, and which weights are frozen.

        Raises:
            InputError: If a patch would go on using this model's modules from inside the copy.
        """
        return copying.copy(self)

    def with_uniform_heads(self) -> Self:
        """A copy with the same logits, zero-padded to the largest head count and head size.

        TransformerLens's per-head tools need one. `padding_heads` lists the heads that were added,
        which attend to nothing. Each layer keeps its own `attn.attn_scale`.

        Raises:
            InputError: If the model has hooks, or its attention was changed.
        """
        return copying.with_uniform_heads(self)

    @property
    def unit_embeddings(self) -> Float[Tensor, "unit d_model"]:
        """A token's embedding is the sum of its units' rows. See `suite.vocab.unit_names`."""
        return read_only(self._unit_embeddings())

    def _unit_embeddings(self) -> Float[Tensor, "unit d_model"]:
        rows = self.embed.by_unit()
        return rows + self.pos_embed.by_unit() if self.architecture.has_labels else rows

    @property
    def edges(self) -> list[str]:
        """The edges of the computational graph, such as "L0H0->L1H2.k", for `patch_edges`.

        Each runs from "embed", a head or an MLP to a later head's q, k or v, an MLP, or "logits".
        """
        return sites.edges(self)

    @cached_property
    def rules(self) -> dict[str, str]:
        """A checksum for each task that is a function, as it was when this model first met it."""
        return rule_checksums(self.suite)

    @property
    def current_pass(self) -> Pass:
        """What the running pass is working on. Its `tokens` are None between passes."""
        return current_pass()

    @property
    def notes(self) -> list[str]:
        """The interventions that are on, in words, in the order in which they began."""
        by_order = {attached.order: attached for _, attached in attached_edits(self)}
        return [attached.describe() for attached in by_order.values()]

    @property
    def intervention(self) -> str:
        """What is being done to this model just now, in words.

        Hooks of your own are named by a code that is new each time that you add them.
        """
        notes = self.notes
        if has_user_hooks(self):
            notes.append(name_user_hooks(self))
        return "; ".join(notes) or "none"

    def changes(self) -> list[Change]:
        """How this model differs from the one that was built, other than in weights and hooks."""
        return self.blueprint.changes(self)

    def check_config(self) -> None:
        """Refuse a `cfg.n_layers` that was set in the hope of changing the model."""
        if self.cfg.n_layers not in (len(self.blocks), len(self.architecture.heads)):
            raise InputError(
                f"cfg.n_layers is {self.cfg.n_layers}, but there are {len(self.blocks)} blocks. "
                "To drop one, delete it from model.blocks."
            )

    def setup(self) -> None:
        """Name the modules and list the hook points, those in a user's own modules too."""
        super().setup()
        for point in self.hook_dict.values():
            if type(point) is HookPoint:
                EditPoint.adopt(point)

    def _points_in(self, layers: slice, with_embeddings: bool) -> list[HookPoint]:
        prefixes = [f"blocks.{layer}." for layer in range(len(self.blocks))[layers]]
        if with_embeddings:
            prefixes += ["hook_embed", "hook_pos_embed"]
        if layers.stop is None:
            prefixes.append("ln_final.")
        return [point for name, point in self.hook_dict.items() if name.startswith(tuple(prefixes))]

    def _apply(self, fn: Callable, recurse: bool = True) -> Self:
        """Every `.to` and `.cuda` comes through here, so `cfg` stays true."""
        super()._apply(fn, recurse)
        weight = next(self.parameters())
        self.cfg.device, self.cfg.dtype = str(weight.device), weight.dtype
        return self

    # What the weights have seen goes with them, in the metadata of a state_dict.
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        metadata["history"] = [run.model_dump(mode="json") for run in self.history]

    def _load_from_state_dict(self, state: dict, prefix: str, metadata: dict, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *args)
        if "history" in metadata:
            self.history = tuple(PastRun(**run) for run in metadata["history"])

    def to(self, *args: Any, print_details: bool = False, **kwargs: Any) -> Self:
        """As in HookedTransformer and `nn.Module`. Nothing is printed."""
        if "device_or_dtype" in kwargs:
            args = (kwargs.pop("device_or_dtype"), *args)
        return super().to(*args, **kwargs)

    def mps(self) -> Self:
        """Move the model to Apple's GPU."""
        return self.to(torch.device("mps"))

    def move_model_modules_to_device(self) -> None:
        """Move every module to `cfg.device`."""
        self.to(self.cfg.device)
