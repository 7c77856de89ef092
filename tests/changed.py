"""Ways in which users change a model. Each takes a stock one, and changes its logits."""

import functools
import types

import torch
from torch import nn
from torch.nn.utils import parametrize

import interp
from interp.model.layers import Attention, Block


def pre_norm(block, resid, forward_pass=None):
    normed = block.ln1(resid)
    resid = resid + block.attn(normed, normed, normed, forward_pass)
    return block.hook_resid_post(resid + block.mlp(block.ln2(resid)))


def patched_blocks(model):
    for block in model.blocks:
        block.forward = types.MethodType(pre_norm, block)


def patched_with_a_partial(model):
    model.blocks[0].forward = functools.partial(pre_norm, model.blocks[0])


class Tilted(interp.Transformer):
    def forward(self, *args, **kwargs):
        logits = super().forward(*args, **kwargs)
        return logits + torch.linspace(0, 9, logits.shape[-1]).cos()


def subclassed_model(model):
    model.__class__ = Tilted


class Halved(Attention):
    def forward(self, *args):
        return super().forward(*args) / 2


def subclassed_attention(model):
    model.blocks[1].attn.__class__ = Halved


class Shifted(nn.Module):
    """Mixes each position with the one before it, which a key-value cache cannot supply."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.inner(x) + self.gate * nn.functional.pad(x, (0, 0, 1, -1))


def wrapped_mlp(model):
    model.blocks[0].mlp = Shifted(model.blocks[0].mlp)


class Late(nn.Module):
    """Differs only from position 12, where a comparison on a short row would miss it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) - 2 * x * (torch.arange(x.shape[1]) >= 12)[:, None]


def late_change(model):
    model.blocks[1].mlp = Late(model.blocks[1].mlp)


def replaced_unembedding(model):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model.unembed = nn.Linear(model.cfg.d_model, model.cfg.d_vocab_out)


def replaced_hook_point(model):
    model.blocks[0].ln1.hook_normalized = nn.Tanh()


def repeated_block(model):
    model.blocks.append(model.blocks[1])


def removed_block(model):
    del model.blocks[0]


def parametrized_weight(model):
    parametrize.register_parametrization(model.blocks[1].attn, "W_V", nn.Tanh())


def learned_temperature(model):
    model.blocks[1].attn.attn_scale = nn.Parameter(torch.tensor(0.5))


def other_temperature(model):
    model.blocks[1].attn.attn_scale = 0.5


def edited_W_O(model):
    model.blocks[1].attn.W_O[0] = 0


def learned_W_O(model):
    model.blocks[1].attn.W_O = nn.Parameter(2 * model.blocks[1].attn.W_O)


CHANGES = [
    patched_blocks,
    patched_with_a_partial,
    subclassed_model,
    subclassed_attention,
    wrapped_mlp,
    late_change,
    replaced_unembedding,
    replaced_hook_point,
    repeated_block,
    removed_block,
    parametrized_weight,
    learned_temperature,
    other_temperature,
    edited_W_O,
    learned_W_O,
]


def patch_the_class(monkeypatch):
    monkeypatch.setattr(Block, "forward", pre_norm)
