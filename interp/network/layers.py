"""The block, with HookedTransformer's names for its weights and hooks."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from interp.errors import InputError
from interp.network.attention import Attention, HeadInput, Stream
from interp.network.config import NO_LENS, Config
from interp.network.embedding import linear_init
from interp.network.memory import Memory
from interp.network.points import EditPoint, is_idle
from interp.network.stock import stock


@stock(settings=["eps"])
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


@stock()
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


@stock()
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

    def forward(self, resid: Stream, memory: Memory | None = None) -> Stream:
        resid = self.hook_resid_pre(resid)
        attn_out = self.attn(*self._head_inputs(resid, "qkv"), memory)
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

    def remember(self, resid: Stream, memory: Memory) -> None:
        """Give `memory` the keys and values that `forward` would, and compute nothing else."""
        key_input, value_input = self._head_inputs(self.hook_resid_pre(resid), "kv")
        self.attn.keys_and_values(key_input, value_input, memory)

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
