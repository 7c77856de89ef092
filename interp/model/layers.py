"""The post-norm block, with HookedTransformer's names for its weights and hooks."""

import math

import einops
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix
from transformer_lens.hook_points import HookPoint

from interp.model.architecture import Config
from interp.model.embedding import linear_init
from interp.model.passes import Memory, is_hooked

Stream = Float[Tensor, "batch pos d_model"]
HeadInput = Stream | Float[Tensor, "batch pos head d_model"]


class LayerNorm(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.eps = cfg.eps
        self.w = nn.Parameter(torch.ones(cfg.d_model))
        self.b = nn.Parameter(torch.zeros(cfg.d_model))
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_model"]:
        if not (is_hooked(self.hook_scale) or is_hooked(self.hook_normalized)):
            return F.layer_norm(x, self.w.shape, self.w, self.b, self.eps)
        x = x - x.mean(-1, keepdim=True)
        variance = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        scale = self.hook_scale((variance + self.eps).sqrt())
        return torch.addcmul(self.b, self.hook_normalized(x / scale), self.w)


class MLP(nn.Module):
    def __init__(self, cfg: Config, rng: torch.Generator) -> None:
        super().__init__()
        self.W_in = linear_init(rng, cfg.d_model, cfg.d_model, cfg.d_mlp)
        self.b_in = linear_init(rng, cfg.d_model, cfg.d_mlp)
        self.W_out = linear_init(rng, cfg.d_mlp, cfg.d_mlp, cfg.d_model)
        self.b_out = linear_init(rng, cfg.d_mlp, cfg.d_model)
        self.hook_pre = HookPoint()
        self.hook_post = HookPoint()

    def forward(self, x: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_model"]:
        pre = self.hook_pre(F.linear(x, self.W_in.T, self.b_in))
        return F.linear(self.hook_post(pre.relu()), self.W_out.T, self.b_out)


class Attention(nn.Module):
    """Causal attention with no biases. `W_O` is a fixed identity: each head owns a slice."""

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
        identity = torch.eye(d_model).view(n_heads, d_head, d_model)
        self.register_buffer("W_O", identity, persistent=False)
        self.hook_q = HookPoint()
        self.hook_k = HookPoint()
        self.hook_v = HookPoint()
        self.hook_attn_scores = HookPoint()
        self.hook_pattern = HookPoint()
        self.hook_z = HookPoint()
        self.hook_result = HookPoint()

    def forward(
        self,
        query_input: HeadInput,
        key_input: HeadInput,
        value_input: HeadInput,
        memory: Memory | None = None,
    ) -> Stream:
        q = self.hook_q(_project(query_input, self.W_Q)).transpose(1, 2)
        k = self.hook_k(_project(key_input, self.W_K)).transpose(1, 2)
        v = self.hook_v(_project(value_input, self.W_V)).transpose(1, 2)
        if memory is not None:
            k, v = memory.extend(self, k, v)
        keys = torch.arange(k.shape[2], device=k.device)
        queries = (keys[None] if memory is None else memory.positions)[:, None, :, None]

        scores = (q @ k.mT).mul_(self.sharpness(queries)).masked_fill_(keys > queries, -torch.inf)
        pattern = self.hook_pattern(self.hook_attn_scores(scores).softmax(-1))
        z = self.hook_z((pattern @ v).transpose(1, 2))
        if self.cfg.use_attn_result:
            return self.hook_result(self.results(z)).sum(2)
        return z.flatten(2) if self.concatenates else z.flatten(2) @ self.W_O.flatten(0, 1)

    def sharpness(self, positions: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape"] | float:
        """What the dot products of a query at each position are multiplied by."""
        if not self.length_scaling:
            return 1 / self.attn_scale
        return (positions + 2).to(self.W_Q.dtype).log() / (math.log(32) * self.attn_scale)

    def results(
        self, z: Float[Tensor, "*shape head d_head"]
    ) -> Float[Tensor, "*shape head d_model"]:
        """What each head adds to the residual stream."""
        pattern = "... head d_head, head d_head d_model -> ... head d_model"
        return einops.einsum(z, self.W_O.to(z), pattern)

    @property
    def concatenates(self) -> bool:
        """Whether `W_O` is still the identity, so that it need not be applied."""
        W_O = self.W_O.flatten(0, 1)
        is_square = len(W_O) == self.cfg.d_model
        return is_square and int(W_O.count_nonzero()) == len(W_O) == int((W_O.diag() == 1).sum())

    @property
    def n_heads(self) -> int:
        return len(self.W_Q)

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)


class Block(nn.Module):
    def __init__(
        self, cfg: Config, n_heads: int, length_scaling: bool, rng: torch.Generator
    ) -> None:
        super().__init__()
        self.cfg = cfg
        self.hook_resid_pre = HookPoint()
        self.hook_q_input = HookPoint()
        self.hook_k_input = HookPoint()
        self.hook_v_input = HookPoint()
        self.attn = Attention(cfg, n_heads, length_scaling, rng)
        self.hook_attn_out = HookPoint()
        self.ln1 = LayerNorm(cfg)
        self.hook_resid_mid = HookPoint()
        self.mlp = MLP(cfg, rng)
        self.hook_mlp_out = HookPoint()
        self.ln2 = LayerNorm(cfg)
        self.hook_resid_post = HookPoint()

    def forward(self, resid: Stream, memory: Memory | None = None) -> Stream:
        resid = self.hook_resid_pre(resid)
        inputs = [resid] * 3
        if self.cfg.use_split_qkv_input:
            # Copies, not views, so that an edit in place reaches one head's one input.
            hooks = (self.hook_q_input, self.hook_k_input, self.hook_v_input)
            inputs = [hook(resid[:, :, None].repeat(1, 1, self.attn.n_heads, 1)) for hook in hooks]
        return self.after_attention(resid + self.hook_attn_out(self.attn(*inputs, memory)))

    def after_attention(
        self, resid: Float[Tensor, "*shape d_model"]
    ) -> Float[Tensor, "*shape d_model"]:
        resid = self.hook_resid_mid(self.ln1(resid))
        return self.hook_resid_post(self.ln2(resid + self.hook_mlp_out(self.mlp(resid))))


def _project(
    x: HeadInput, weights: Float[Tensor, "head d_model d_head"]
) -> Float[Tensor, "batch pos head d_head"]:
    axes = "batch pos d_model" if x.ndim == 3 else "batch pos head d_model"
    return einops.einsum(x, weights, f"{axes}, head d_model d_head -> batch pos head d_head")
