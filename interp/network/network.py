"""The forward pass. Whatever it computes is what the library scores, trains, copies and saves."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Self

from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule

from interp.errors import InputError, check_choice, check_type
from interp.network import inputs
from interp.network.architecture import Architecture
from interp.network.config import make_config
from interp.network.embedding import Embed, FourierPosEmbed, FourierUnembed, PosEmbed, Unembed
from interp.network.inputs import Input
from interp.network.layers import Block, LayerNorm
from interp.network.loss import loss_weights, token_losses
from interp.network.passes import Pass, current_pass, running
from interp.network.points import EditPoint, attached_edits, has_user_hooks, reaching
from interp.network.read_only import read_only
from interp.network.stock import Blueprint, Change, stock
from interp.network.watching import watching
from interp.seeds import torch_stream
from interp.tasks import PAD, Batch, Suite
from interp.tasks.checksums import check_rules, rule_checksums
from interp.tasks.exposure import Exposure

USER_HOOKS = "your own hooks"


class Output(NamedTuple):
    logits: Float[Tensor, "batch pos d_out"]
    loss: Tensor


@stock(settings=["architecture"], may_differ=("__init__", "to_tokens", "loss_fn"))
class Network(HookedRootModule):
    """The paper's model, or a variant. `Transformer` adds HookedTransformer's other methods."""

    hook_dict: dict[str, HookPoint]
    mod_dict: dict[str, nn.Module]
    pos_embed: PosEmbed | FourierPosEmbed
    unembed: Unembed | FourierUnembed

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
        self.history: tuple[Exposure, ...] = ()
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
        """Run the model. The arguments are HookedTransformer's.

        Args:
            input: Token ids, a `Batch` or text. With `start_at_layer`, the stream.
            return_type: "logits", "loss", "both" or None.
            loss_per_token: Give the loss of each prediction, and not their weighted sum.
            prepend_bos: Must be false for text, because there is no BOS token.
            padding_side: Must be "right".
            start_at_layer: Skip the embeddings and the layers before this one.
            tokens: With `start_at_layer`, the stream's tokens, for a loss or a role.
            shortformer_pos_embed: Must be None.
            attention_mask: [batch, pos], with 0 for each token that no query may attend to.
            stop_at_layer: Return the stream before this layer.
            past_kv_cache: Must be None. `generate` keeps a cache of its own.

        Returns:
            What `return_type` names. The logits are [batch, pos, cfg.d_vocab_out].

        Raises:
            InputError: For an argument that is wrong, or that does not apply to this model.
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
            resid, forward_pass = None, self._pass_over_tokens(input, attention_mask)
        else:
            resid, forward_pass = self._pass_over_stream(input, tokens, attention_mask)

        # A twin is given only the hooks that write, so those have to be told from the others.
        edits = (edit for point in self.hook_dict.values() for edit in getattr(point, "edits", ()))
        with watching(self) if any(edit.twin for edit in edits) else nullcontext():
            resid = self.run(forward_pass, resid, slice(start_at_layer, stop_at_layer))
        if stop_at_layer is not None:
            return resid
        if return_type is None:
            return None
        logits = self.unembed(resid)
        if return_type == "logits":
            return logits
        targets = _without_hidden(forward_pass.known_tokens, forward_pass.attention_mask)
        loss = self.loss_fn(logits, targets, loss_per_token)
        return loss if return_type == "loss" else Output(logits, loss)

    def run(
        self,
        forward_pass: Pass,
        resid: Float[Tensor, "batch pos d_model"] | None = None,
        layers: slice = slice(None),
    ) -> Float[Tensor, "batch pos d_model"]:
        """For the library: the stream after `layers`, for a pass whose tokens have been checked.

        If `layers` has no end, this is what the unembedding reads, so any final norm is applied.
        """
        points = self._points_in(layers, with_embeddings=resid is None)
        with running(forward_pass), reaching(points):
            if resid is None:
                tokens = forward_pass.known_tokens
                if forward_pass.memory is not None:
                    tokens = tokens.gather(1, forward_pass.memory.positions)
                resid = self.hook_embed(self.embed(tokens))
                if self.architecture.has_labels:
                    resid = resid + self.hook_pos_embed(self.pos_embed(tokens))
            for block in list(self.blocks)[layers]:
                resid = block(resid, forward_pass.memory)
            return self.before_unembedding(resid) if layers.stop is None else resid

    def before_unembedding(
        self, resid: Float[Tensor, "*shape d_model"]
    ) -> Float[Tensor, "*shape d_model"]:
        """For the library: the last block's stream, through the final norm if there is one."""
        return self.ln_final(resid) if self.cfg.norm == "pre" else resid

    def loss_fn(
        self,
        logits: Float[Tensor, "batch pos d_out"],
        tokens: Int[Tensor, "batch pos"],
        per_token: bool = False,
        *,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Compute the training loss from logits.

        Args:
            logits: [batch, pos, d_out].
            tokens: The teacher-forced rows that they came from.
            per_token: Give each prediction's cross-entropy, which is 0 where none is scored.
            attention_mask: No prediction from or of a token that it hides is scored.

        Returns:
            One number, or [batch, pos - 1] of them.

        Raises:
            InputError: If a row has no answer after its first EOS.
        """
        if not isinstance(per_token, int):
            raise InputError("The third argument is per_token. Pass attention_mask by name.")
        tokens = tokens.to(logits.device)
        tokens = _without_hidden(tokens, inputs.check_attention_mask(attention_mask, tokens))
        weights = loss_weights(self.suite.vocab, tokens)
        losses = token_losses(self.suite.vocab, logits[:, :-1], tokens[:, 1:])
        return losses * (weights > 0) if per_token else (losses * weights).sum()

    def as_tokens(self, input: Input, attention_mask: Any = None) -> Int[Tensor, "batch pos"]:
        """For the library: whatever the model accepts, as checked tokens on its device."""
        if isinstance(input, Batch):
            check_batch(self, input)
            input = input.tokens
        ids = self.to_tokens(input) if inputs.is_text(input) else input
        tokens = inputs.check_rows(self.suite, ids).to(self.cfg.device)
        inputs.check_padding(tokens, inputs.check_attention_mask(attention_mask, tokens))
        return tokens

    def to_tokens(
        self,
        input: Any,
        prepend_bos: bool | None = None,
        truncate: bool = True,
        *,
        padding_side: str | None = None,
        move_to_device: bool = True,
    ) -> Int[Tensor, "batch pos"]:
        """Read text as tokens.

        Args:
            input: A prompt such as "copy: red circle solid, blue square dotted", or a list of them.
                Text that holds `<eos>` is read token by token, in the form that `to_string` writes.
            prepend_bos: Must be false for text, because there is no BOS token.
            truncate: Has no effect, because no position is too late for this model.
            padding_side: Must be "right".
            move_to_device: Put them on the model's device.

        Returns:
            [batch, pos], padded on the right.

        Raises:
            InputError: For a word that names no task or value.
        """
        inputs.check_text_options(input, prepend_bos, padding_side)
        tokens = inputs.parse_texts(self.suite, input)
        return tokens.to(self.cfg.device) if move_to_device else tokens

    @property
    def unit_embeddings(self) -> Float[Tensor, "unit d_model"]:
        """A token's embedding is the sum of its units' rows. See `suite.vocab.unit_names`."""
        return read_only(self.embeddings_by_unit())

    def embeddings_by_unit(self) -> Float[Tensor, "unit d_model"]:
        """For the library: `unit_embeddings`, as a plain tensor."""
        rows = self.embed.by_unit()
        return rows + self.pos_embed.by_unit() if self.architecture.has_labels else rows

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
        by_turn = {attached.turn: attached for _, attached in attached_edits(self)}
        return [attached.describe() for attached in by_turn.values()]

    @property
    def intervention(self) -> str:
        """What is being done to this model just now, in words."""
        return "; ".join(self.notes + [USER_HOOKS] * has_user_hooks(self)) or "none"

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

    def refresh_hook_points(self) -> None:
        """Bring `hook_dict` up to date, if modules were replaced, moved or added."""
        points = [module for module in self.modules() if isinstance(module, HookPoint)]
        if points == list(self.hook_dict.values()):
            return
        old_names = {point: name for name, point in self.hook_dict.items()}
        self.setup()
        # A hook keeps its name when its module is only wrapped in another.
        for name, point in self.hook_dict.items():
            old_name = old_names.get(point, name)
            if old_name not in self.hook_dict and old_name.split(".")[:2] == name.split(".")[:2]:
                point.name = old_name
        self.hook_dict = {point.name: point for point in self.hook_dict.values()}
        self.mod_dict |= self.hook_dict

    def _pass_over_tokens(self, input: Input, attention_mask: Any) -> Pass:
        masked = {} if attention_mask is None else {"attention_mask": attention_mask}
        tokens, outer = self.as_tokens(input, **masked), current_pass()
        # The library says in this way which rows it has given to a forward of the user's.
        rows = outer.rows if outer.tokens is input else None
        return Pass(self.suite, tokens, rows, attention_mask=self._mask(attention_mask, tokens))

    def _pass_over_stream(
        self, stream: Any, tokens: Tensor | None, attention_mask: Any
    ) -> tuple[Float[Tensor, "batch pos d_model"], Pass]:
        if not (isinstance(stream, Tensor) and stream.shape[2:] == (self.cfg.d_model,)):
            raise InputError(
                "With start_at_layer, pass the residual stream: [batch, pos, d_model]."
            )
        tokens = None if tokens is None else self.as_tokens(tokens, attention_mask)
        if tokens is not None and tokens.shape != stream.shape[:2]:
            raise InputError(
                f"Tokens of shape {tuple(tokens.shape)} do not go with a stream of shape "
                f"{tuple(stream.shape)}. Pass the tokens that it came from."
            )
        mask = self._mask(attention_mask, stream)
        # A copy, so that a hook's edit in place does not reach the caller's tensor.
        return stream.clone(), Pass(self.suite, tokens, attention_mask=mask)

    def _mask(self, attention_mask: Any, like: Tensor) -> Bool[Tensor, "batch pos"] | None:
        if attention_mask is not None:
            require_stock(self, "attention_mask", ["attn"])
        return inputs.check_attention_mask(attention_mask, like)

    def _points_in(self, layers: slice, with_embeddings: bool) -> list[HookPoint]:
        prefixes = [f"blocks.{layer}." for layer in range(len(self.blocks))[layers]]
        prefixes += ["hook_embed", "hook_pos_embed"] * with_embeddings
        prefixes += ["ln_final."] * (layers.stop is None)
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
            self.history = tuple(Exposure(**run) for run in metadata["history"])


def check_batch(model: Network, batch: Batch) -> None:
    check_type(model, nn.Module, "a model from interp.load")
    check_type(batch, Batch, "a batch from model.suite.sample")
    check_rules(model.suite, model.rules)
    batch.check_for(model.suite)


def require_stock(model: Network, purpose: str, parts: Sequence[str]) -> None:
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


def _without_hidden(
    tokens: Int[Tensor, "batch pos"], attention_mask: Bool[Tensor, "batch pos"] | None
) -> Int[Tensor, "batch pos"]:
    return tokens if attention_mask is None else tokens.masked_fill(~attention_mask, PAD)
