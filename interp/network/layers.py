"""The post-norm block, with HookedTransformer's names for its weights and hooks."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from interp.network.attention import Attention, HeadInput, Stream
from interp.network.config import Config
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
    def __init__(
        self, cfg: Config, n_heads: int, length_scaling: bool, rng: torch.Generator
    ) -> None:
        super().__init__()
        self.cfg = cfg
        self.hook_resid_pre = EditPoint()
        self.hook_q_input = EditPoint()
        self.hook_k_input = EditPoint()
        self.hook_v_input = EditPoint()
        self.attn = Attention(cfg, n_heads, length_scaling, rng)
        self.hook_attn_out = EditPoint()
        self.ln1 = LayerNorm(cfg)
        self.hook_resid_mid = EditPoint()
        self.mlp = MLP(cfg, rng)
        self.hook_mlp_out = EditPoint()
        self.ln2 = LayerNorm(cfg)
        self.hook_resid_post = EditPoint()

    def forward(self, resid: Stream, memory: Memory | None = None) -> Stream:
        resid = self.hook_resid_pre(resid)
        hooks = (self.hook_q_input, self.hook_k_input, self.hook_v_input)
        inputs = [self._head_input(resid, hook) for hook in hooks]
        return self.after_attention(resid + self.hook_attn_out(self.attn(*inputs, memory)))

    def remember(self, resid: Stream, memory: Memory) -> None:
        """Give `memory` the keys and values that `forward` would, and compute nothing else."""
        resid = self.hook_resid_pre(resid)
        inputs = [self._head_input(resid, hook) for hook in (self.hook_k_input, self.hook_v_input)]
        self.attn.keys_and_values(inputs[0], inputs[1], memory)

    def _head_input(self, resid: Stream, hook: EditPoint) -> HeadInput:
        if not self.cfg.use_split_qkv_input:
            return resid
        # Copies, not views, so that an edit in place reaches one head's one input.
        return hook(resid[:, :, None].repeat(1, 1, self.attn.n_heads, 1))

    def after_attention(
        self, resid: Float[Tensor, "*shape d_model"]
    ) -> Float[Tensor, "*shape d_model"]:
        resid = self.hook_resid_mid(self.ln1(resid))
        return self.hook_resid_post(self.ln2(resid + self.hook_mlp_out(self.mlp(resid))))
