"""The block, attention, the MLP and the norm, with HookedTransformer's names."""

import math
from collections.abc import Sequence
from typing import Any

import einops
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from interp.errors import InputError
from interp.model.blueprint import built_in
from interp.model.config import NO_LENS, Config
from interp.model.embedding import linear_init
from interp.model.hook_points import EditPoint, is_idle
from interp.model.passes import KeyValueCache, current_pass
from interp.model.positions import alibi_slopes, rotated
from interp.model.read_only import read_only

Stream = Float[Tensor, "batch pos d_model"]


HeadInput = Stream | Float[Tensor, "batch pos head d_model"]


_BIASES = ("b_Q", "b_K", "b_V", "b_O")


@built_in()
class Block(nn.Module):
    """Attention and then an MLP, each added to the stream.

    Under pre-norm, `ln1` and `ln2` normalise what each of the two reads. Under post-norm they
    normalise the stream after each has been added. A part that a variant lacks is absent.
    """

    def __init__(
        self, cfg: Config, n_heads: int, length_scaling: bool, rng: torch.Generator
    ) -> None:
        super().__init__()
        self.cfg = cfg
        self.hook_resid_pre = EditPoint()
        if cfg.is_additive:
            self.hook_attn_in = EditPoint()
        self.hook_q_input = EditPoint()
        self.hook_k_input = EditPoint()
        self.hook_v_input = EditPoint()
        self.attn = Attention(cfg, n_heads, length_scaling, rng)
        self.hook_attn_out = EditPoint()
        if cfg.norm != "none":
            self.ln1 = LayerNorm(cfg)
        if not cfg.attn_only:
            self.hook_resid_mid = EditPoint()
            if cfg.is_additive:
                self.hook_mlp_in = EditPoint()
            self.mlp = MLP(cfg, rng)
            self.hook_mlp_out = EditPoint()
            if cfg.norm != "none":
                self.ln2 = LayerNorm(cfg)
        self.hook_resid_post = EditPoint()

        self.mlp_input_includes_attn = not cfg.attn_only  # which TransformerLens 4's tools read

    def forward(self, resid: Stream, kv_cache: KeyValueCache | None = None) -> Stream:
        resid = self.hook_resid_pre(resid)
        attn_out = self.attn(*self._head_inputs(resid, "qkv"), kv_cache)
        return self.after_attention(resid + self.hook_attn_out(attn_out))

    def after_attention(
        self, resid: Float[Tensor, "*shape d_model"]
    ) -> Float[Tensor, "*shape d_model"]:
        if self.cfg.norm == "post":
            resid = self.ln1(resid)
        if self.cfg.attn_only:
            return self.hook_resid_post(resid)

        resid = self.hook_resid_mid(resid)
        mlp_in = self.hook_mlp_in(resid.clone()) if self.cfg.use_hook_mlp_in else resid
        if self.cfg.norm == "pre":
            mlp_in = self.ln2(mlp_in)
        resid = resid + self.hook_mlp_out(self.mlp(mlp_in))
        if self.cfg.norm == "post":
            resid = self.ln2(resid)
        return self.hook_resid_post(resid)

    def fill_cache(self, resid: Stream, kv_cache: KeyValueCache) -> None:
        """Give `kv_cache` the keys and values that `forward` would, and compute nothing else."""
        key_input, value_input = self._head_inputs(self.hook_resid_pre(resid), "kv")
        self.attn.keys_and_values(key_input, value_input, kv_cache)

    def before_attention(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return self.ln1(x) if self.cfg.norm == "pre" else x

    @property
    def norms_on_stream(self) -> list[nn.Module]:
        """The norms that the stream itself passes through, in order."""
        if self.cfg.is_additive:
            return []
        return [self.ln1] if self.cfg.attn_only else [self.ln1, self.ln2]

    def __getattr__(self, name: str) -> Any:
        if name == "hook_out_is_single_residual_stream":  # TransformerLens's lenses ask first
            raise InputError(NO_LENS)
        return super().__getattr__(name)

    def _head_inputs(self, resid: Stream, parts: str) -> list[HeadInput]:
        """What attention reads for each of `parts`, which are among "q", "k" and "v"."""
        if not (self.cfg.use_attn_in or self.cfg.use_split_qkv_input):
            return [self.before_attention(resid)] * len(parts)
        # Copies, not views, so that an edit in place reaches one head's one input.
        by_head = resid[:, :, None].repeat(1, 1, self.attn.n_heads, 1)
        if self.cfg.use_attn_in:
            by_head = self.hook_attn_in(by_head)
        if not self.cfg.use_split_qkv_input:
            return [self.before_attention(by_head)] * len(parts)

        inputs = []
        for part in parts:
            x = getattr(self, f"hook_{part}_input")(by_head.clone())
            if self.cfg.is_additive:
                x = getattr(self.attn, f"hook_{part}_input")(x)
            inputs.append(self.before_attention(x))
        return inputs


@built_in(settings=("attn_scale", "length_scaling", "rotary_dim", "slopes"))
class Attention(nn.Module):
    """There are no biases. Unless it is learned, `W_O` is a fixed identity, so that each head owns
    a slice of the stream.

    RoPE turns the first `rotary_dim` dimensions of queries and keys, and ALiBi has `slopes`.
    """

    W_O: Tensor

    def __init__(
        self, cfg: Config, n_heads: int, length_scaling: bool, rng: torch.Generator
    ) -> None:
        super().__init__()
        self.cfg, self.length_scaling = cfg, length_scaling
        d_model, d_head = cfg.d_model, cfg.d_model // n_heads
        self.attn_scale = math.sqrt(d_head)
        self.W_Q = linear_init(rng, d_model, n_heads, d_model, d_head)
        self.W_K = linear_init(rng, d_model, n_heads, d_model, d_head)
        self.W_V = linear_init(rng, d_model, n_heads, d_model, d_head)
        self._unpadded_shape, self.n_padding_heads = (n_heads, d_head, d_model), 0
        if cfg.output_projection:
            self.W_O = linear_init(rng, d_model, n_heads, d_head, d_model)
        else:
            self.register_buffer("W_O", self._identity())
        for name in _BIASES:
            self.register_parameter(name, None)
        self.rotary_dim = d_head if cfg.positional_embedding_type == "rotary" else 0
        self.slopes = alibi_slopes(n_heads) if cfg.positional_embedding_type == "alibi" else ()

        if cfg.is_additive:
            # Where TransformerLens 4's tools look for the block's hooks of these names.
            self.hook_q_input = EditPoint()
            self.hook_k_input = EditPoint()
            self.hook_v_input = EditPoint()
        self.hook_q = EditPoint()
        self.hook_k = EditPoint()
        self.hook_v = EditPoint()
        if self.rotary_dim:
            self.hook_rot_q = EditPoint()
            self.hook_rot_k = EditPoint()
        self.hook_attn_scores = EditPoint()
        self.hook_pattern = EditPoint(saved=True)
        self.hook_z = EditPoint()
        self.hook_result = EditPoint()

    def forward(
        self,
        query_input: HeadInput,
        key_input: HeadInput,
        value_input: HeadInput,
        kv_cache: KeyValueCache | None = None,
    ) -> Stream:
        positions = _positions(query_input, kv_cache)
        q = self.hook_q(_project(query_input, self.W_Q))
        k, v = self.keys_and_values(key_input, value_input, kv_cache)
        if self.rotary_dim:
            q = self.hook_rot_q(rotated(q, positions, self.rotary_dim))

        keys = torch.arange(k.shape[2], device=k.device)[None]
        queries = keys if kv_cache is None else kv_cache.positions
        hidden = keys[:, None] > queries[:, :, None]
        key_positions = keys
        if (attention_mask := current_pass().attention_mask) is not None:
            hidden = hidden | ~attention_mask[:, None]
            key_positions = positions

        scores = (q.transpose(1, 2) @ k.mT).mul_(self.sharpness(positions[:, None, :, None]))
        if self.slopes:
            scores = scores.add_(self.distance_bias(positions, key_positions))
        scores = scores.masked_fill_(hidden[:, None], -torch.inf)
        if self.n_padding_heads:  # which attend to nothing
            scores[:, -self.n_padding_heads :] = -torch.inf
        scores = self.hook_attn_scores(scores)
        pattern = self.hook_pattern(_softmax_or_zeros(scores))
        z = self.hook_z((pattern @ v).transpose(1, 2))
        if self.cfg.use_attn_result:
            return self.hook_result(self.results(z)).sum(2)
        return z.flatten(2) if self.concatenates else z.flatten(2) @ self.W_O.flatten(0, 1)

    def keys_and_values(
        self, key_input: HeadInput, value_input: HeadInput, kv_cache: KeyValueCache | None
    ) -> tuple[Float[Tensor, "batch head key d_head"], Float[Tensor, "batch head key d_head"]]:
        """With a `kv_cache`, they follow those that it holds."""
        k = self.hook_k(_project(key_input, self.W_K))
        v = self.hook_v(_project(value_input, self.W_V))
        if self.rotary_dim:
            k = self.hook_rot_k(rotated(k, _positions(key_input, kv_cache), self.rotary_dim))
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        return (k, v) if kv_cache is None else kv_cache.extend(self, k, v)

    def sharpness(self, positions: Int[Tensor, "*shape"]) -> Tensor | float:
        """What the dot products of a query at each position are multiplied by."""
        if not self.length_scaling:
            return 1 / self.attn_scale
        return (positions + 2).to(self.W_Q.dtype).log() / (math.log(32) * self.attn_scale)

    def distance_bias(
        self, queries: Int[Tensor, "#batch query"], keys: Int[Tensor, "#batch key"]
    ) -> Float[Tensor, "#batch head query key"]:
        """What ALiBi adds to the scores of queries and keys at these positions."""
        distances = queries[:, None, :, None] - keys[:, None, None, :]
        return -self.W_Q.new_tensor(self.slopes)[:, None, None] * distances

    def results(
        self, z: Float[Tensor, "*shape head d_head"]
    ) -> Float[Tensor, "*shape head d_model"]:
        """What each head adds to the residual stream."""
        pattern = "... head d_head, head d_head d_model -> ... head d_model"
        return einops.einsum(z, self.W_O.to(z), pattern)

    @property
    def concatenates(self) -> bool:
        """Whether `W_O` is still the identity and takes no gradient, so it need not be applied."""
        W_O = self.W_O.flatten(0, 1)
        if W_O.shape[0] != W_O.shape[1] or self.W_O.requires_grad:
            return False
        return int(W_O.count_nonzero()) == len(W_O) == int((W_O.diag() == 1).sum())

    @property
    def n_heads(self) -> int:
        return len(self.W_Q)

    @property
    def QK(self) -> FactoredMatrix:
        """Under RoPE, this is for a query and a key at one position."""
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def __getattr__(self, name: str) -> Any:
        """The biases, which this layer lacks, read as zeros that cannot be written to."""
        value = super().__getattr__(name)
        if value is None and name in _BIASES:
            n_heads, d_model, d_head = self.W_Q.shape
            return read_only(self.W_Q.new_zeros((d_model,) if name == "b_O" else (n_heads, d_head)))
        return value

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        is_unchanged = type(self) is Attention and "forward" not in vars(self)
        if is_unchanged and name in _BIASES and param is not None:
            raise InputError(
                f"This attention never adds {name}. Give it a forward of your own first, or add "
                "the bias with interp.edit."
            )
        super().register_parameter(name, param)

    def _identity(self) -> Float[Tensor, "head d_head d_model"]:
        """`W_O` as it was built, with any padding that `with_uniform_heads` gave the heads."""
        n_heads, d_model, d_head = self.W_V.shape
        identity = torch.eye(d_model).view(self._unpadded_shape)
        return pad_to(identity, (n_heads, d_head, d_model)).to(self.W_V)

    # A state_dict holds W_O only if it was edited or is trained, so stock weights keep their keys.
    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        is_fixed = not (self.cfg.output_projection or self.W_O.requires_grad)
        if is_fixed and torch.equal(self.W_O, self._identity()):
            destination.pop(f"{prefix}W_O", None)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        has_the_others = all(f"{prefix}{name}" in state_dict for name in ("W_Q", "W_K", "W_V"))
        if has_the_others and not self.cfg.output_projection:
            state_dict.setdefault(f"{prefix}W_O", self._identity())
        super()._load_from_state_dict(state_dict, prefix, *args)


@built_in()
class MLP(nn.Module):
    def __init__(self, cfg: Config, rng: torch.Generator) -> None:
        super().__init__()
        self.W_in = linear_init(rng, cfg.d_model, cfg.d_model, cfg.d_mlp)
        self.b_in = linear_init(rng, cfg.d_model, cfg.d_mlp)
        self.W_out = linear_init(rng, cfg.d_mlp, cfg.d_mlp, cfg.d_model)
        self.b_out = linear_init(rng, cfg.d_mlp, cfg.d_model)
        self.hook_pre = EditPoint()
        self.hook_post = EditPoint(saved=True)

    def forward(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_model"]:
        pre = self.hook_pre(F.linear(x, self.W_in.T, self.b_in))
        return F.linear(self.hook_post(pre.relu()), self.W_out.T, self.b_out)


@built_in(settings=["eps"])
class LayerNorm(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.eps = cfg.eps
        self.w = nn.Parameter(torch.ones(cfg.d_model))
        self.b = nn.Parameter(torch.zeros(cfg.d_model))
        self.hook_scale = EditPoint(saved=True)
        self.hook_normalized = EditPoint()

    def forward(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_model"]:
        if is_idle(self.hook_scale) and is_idle(self.hook_normalized):
            return F.layer_norm(x, self.w.shape, self.w, self.b, self.eps)
        x = x - x.mean(-1, keepdim=True)
        variance = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        scale = self.hook_scale((variance + self.eps).sqrt())
        return torch.addcmul(self.b, self.hook_normalized(x / scale), self.w)


def pad_to(weights: Tensor, shape: Sequence[int]) -> Tensor:
    """`weights`, with zeros after the end of each axis."""
    missing = [size - has for size, has in zip(shape, weights.shape, strict=True)]
    return F.pad(weights, [amount for count in reversed(missing) for amount in (0, count)])


def _positions(x: HeadInput, kv_cache: KeyValueCache | None) -> Int[Tensor, "#batch pos"]:
    """Of the tokens that this pass computes. Those that an attention mask hides do not count."""
    attention_mask = current_pass().attention_mask
    if attention_mask is not None:
        return attention_mask.cumsum(1) - 1
    return (
        torch.arange(x.shape[1], device=x.device)[None] if kv_cache is None else kv_cache.positions
    )


def _project(
    x: HeadInput, weights: Float[Tensor, "head d_model d_head"]
) -> Float[Tensor, "batch pos head d_head"]:
    axes = "batch pos d_model" if x.ndim == 3 else "batch pos head d_model"
    return einops.einsum(x, weights, f"{axes}, head d_model d_head -> batch pos head d_head")


def _softmax_or_zeros(scores: Float[Tensor, "*shape key"]) -> Float[Tensor, "*shape key"]:
    """A query with every key masked attends to nothing. Its gradient is zero too, and not NaN."""
    pattern = scores.softmax(-1)
    if not pattern[..., 0].isnan().any():
        return pattern
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0.0).softmax(-1).masked_fill(is_blind, 0.0)
