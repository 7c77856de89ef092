"""The transformer block, attention, the MLP and the layer norm, with HookedTransformer's names."""

import math

import einops
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp.model.blueprint import built_in
from interp.model.config import Config
from interp.model.hook_points import EditPoint, is_idle
from interp.model.parameters import AttentionWeights, linear_init
from interp.model.passes import Pass, count_tokens, current_pass
from interp.model.positions import alibi_slopes, gap_scores, rotated

Stream = Float[Tensor, "batch pos d_model"]

HeadInput = Stream | Float[Tensor, "batch pos head d_model"]
ByHead = Float[Tensor, "batch pos head d_head"]

# It acts as W_gap's learning rate. A larger one makes training noisy.
GAP_GAIN = 0.5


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

    def forward(self, resid: Stream, forward_pass: Pass | None = None) -> Stream:
        resid = self.hook_resid_pre(resid)
        attn_out = self.attn(*self.head_inputs(resid, "qkv"), forward_pass)
        return self.after_attention(resid + self.hook_attn_out(attn_out))

    def after_attention(
        self, resid: Float[Tensor, "*shape d_model"]
    ) -> Float[Tensor, "*shape d_model"]:
        count_tokens(resid)  # every route comes through here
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

    def before_attention(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return self.ln1(x) if self.cfg.norm == "pre" else x

    @property
    def norms_on_stream(self) -> list[nn.Module]:
        """The norms that the stream itself passes through, in order."""
        if self.cfg.is_additive:
            return []
        return [self.ln1] if self.cfg.attn_only else [self.ln1, self.ln2]

    def head_inputs(self, resid: Stream, parts: str) -> list[HeadInput]:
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
class Attention(AttentionWeights):
    """Causal self-attention.

    RoPE turns the first `rotary_dim` dimensions of queries and keys, and ALiBi has `slopes`.
    With label gaps, `W_gap` reads from the query how much each feature of a gap counts.
    """

    def __init__(
        self, cfg: Config, n_heads: int, length_scaling: bool, rng: torch.Generator
    ) -> None:
        super().__init__(cfg, n_heads, rng)
        d_head = cfg.d_model // n_heads
        self.attn_scale, self.length_scaling = math.sqrt(d_head), length_scaling
        if cfg.label_gaps:
            self.attn_scale /= 2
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
        if cfg.label_gaps:
            self.hook_gap_weights = EditPoint(saved=True)
        self.hook_attn_scores = EditPoint()
        self.hook_pattern = EditPoint(saved=True)
        self.hook_z = EditPoint()
        self.hook_result = EditPoint()

    def forward(
        self,
        query_input: HeadInput,
        key_input: HeadInput,
        value_input: HeadInput,
        forward_pass: Pass | None = None,
    ) -> Stream:
        inputs = (query_input, key_input, value_input)
        z = self.hook_z(self.attend(*inputs, forward_pass or current_pass()))
        if self.cfg.use_attn_result:
            return self.hook_result(self.results(z)).sum(2)
        return z.flatten(2) if self.concatenates else z.flatten(2) @ self.W_O.flatten(0, 1)

    def attend(
        self,
        query_input: HeadInput,
        key_input: HeadInput,
        value_input: HeadInput,
        forward_pass: Pass,
    ) -> ByHead:
        q = self.hook_q(_project(query_input, self.W_Q))
        gap_bias = self.gap_bias(query_input, forward_pass) if self.cfg.label_gaps else None
        k, v = self.keys_and_values(key_input, value_input, forward_pass)
        scores = self.scores(q, k, forward_pass)
        if gap_bias is not None:
            scores += gap_bias
        pattern = self.hook_pattern(_softmax_or_zeros(self.hook_attn_scores(scores)))
        return (pattern @ v).transpose(1, 2)

    def keys_and_values(
        self, key_input: HeadInput, value_input: HeadInput, forward_pass: Pass
    ) -> tuple[Float[Tensor, "batch head key d_head"], Float[Tensor, "batch head key d_head"]]:
        k = self.hook_k(_project(key_input, self.W_K))
        v = self.hook_v(_project(value_input, self.W_V))
        if self.rotary_dim:
            k = self.hook_rot_k(rotated(k, forward_pass.position_ids(k), self.rotary_dim))
        return forward_pass.with_past(self, k.transpose(1, 2), v.transpose(1, 2))

    def scores(
        self, q: ByHead, k: Float[Tensor, "batch head key d_head"], forward_pass: Pass
    ) -> Float[Tensor, "batch head query key"]:
        positions = forward_pass.position_ids(q)
        key_positions, is_masked = forward_pass.causal_mask(k)
        if self.rotary_dim:
            q = self.hook_rot_q(rotated(q, positions, self.rotary_dim))
        scores = q.transpose(1, 2) @ k.mT
        scores *= self.sharpness(positions[:, None, :, None])
        if self.slopes:
            scores += self.distance_bias(positions, key_positions)
        return scores.masked_fill_(is_masked[:, None], -torch.inf)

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

    def gap_bias(
        self, query_input: HeadInput, forward_pass: Pass
    ) -> Float[Tensor, "batch head query key"]:
        """What the gaps between labels add to the scores."""
        weights = self.hook_gap_weights(GAP_GAIN * _project(query_input, self.W_gap))
        positions = forward_pass.position_ids(weights)[..., None, None]
        length_factor = self.sharpness(positions) * self.attn_scale
        return gap_scores(weights * length_factor, *forward_pass.labels())

    def results(
        self, z: Float[Tensor, "*shape head d_head"]
    ) -> Float[Tensor, "*shape head d_model"]:
        """What each head adds to the residual stream."""
        pattern = "... head d_head, head d_head d_model -> ... head d_model"
        return einops.einsum(z, self.W_O.to(z), pattern)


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


def _project(x: HeadInput, weights: Float[Tensor, "head d_model d_head"]) -> ByHead:
    axes = "batch pos d_model" if x.ndim == 3 else "batch pos head d_model"
    return einops.einsum(x, weights, f"{axes}, head d_model d_head -> batch pos head d_head")


def _softmax_or_zeros(scores: Float[Tensor, "*shape key"]) -> Float[Tensor, "*shape key"]:
    """A query with every key masked attends to nothing. Its gradient is zero too, and not NaN."""
    pattern = scores.softmax(-1)
    if not pattern[..., 0].isnan().any():
        return pattern
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0.0).softmax(-1).masked_fill(is_blind, 0.0)
