"""Widen a two-layer model without norms, and plant parts in it that leave its logits as they were.

Its first block is cut in two, to make room for an MLP between the heads and their own MLP:

| layer | heads | MLP |
|---|---|---|
| 0 | the first layer's, and a twin of one | doubles either twin if the other falls silent |
| 1 | a decoy | the first layer's |
| 2 | the second layer's, and four planted ones | the second layer's |
"""

import math

import torch
from torch import Tensor

from interp.model.parameters import pad_to
from interp.model.sites import components
from interp.model.transformer import Transformer
from interp.seeds import torch_stream
from interp.testbed.wiring import Dimensions, add_decoy, blank_model, named_dimensions

TWIN, CANCELLING, UNREAD_HEAD, UNREAD_FEATURE = (
    "twin",
    "cancelling",
    "unread head",
    "unread feature",
)
BACKUP = "L0MLP"
# The planted features are in these keys, beside those that the model's own heads compare.
SITE = "blocks.2.attn.hook_k"
_JUNK, _LOUDER = 4, 30.0


def planted_features(model: Transformer) -> list[str]:
    return [model.suite.feature_names[-1], "label"]


def grafted_name(part: str) -> str:
    """Where a part of the base model ends up."""
    return "L1MLP" if part == "L0MLP" else part.replace("L1", "L2")


@torch.no_grad()
def graft(
    base: Transformer, doubled: int, imitated: int, seed: int
) -> tuple[Transformer, dict[str, str]]:
    """The new model, in float64, and the trap that each planted head belongs to.

    Head `doubled` of layer 0 gets the twin. The other traps attend as `imitated` of layer 1 does.
    """
    (n_first, n_second), old_width = base.architecture.heads, base.cfg.d_model
    d_twin, vocab = old_width // n_first + 1, base.suite.vocab
    n_planted = sum(vocab.field_sizes[name] for name in planted_features(base))
    sizes = [old_width, d_twin, n_planted, 1, _JUNK]
    heads = (n_first + 1, 1, n_second + 4)
    least = max(sum(sizes), heads[0] * d_twin, heads[2] * max(old_width // n_second, n_planted))
    width = math.lcm(*heads) * math.ceil(least / math.lcm(*heads))
    d_mlp = max(base.cfg.d_mlp, 2 * d_twin)
    model = blank_model(
        base.suite, base.architecture.replace(heads=heads, d_model=width, d_mlp=d_mlp), "testbed"
    )
    old, difference, planted, one, junk = named_dimensions(width, sizes)
    _carry_over(base, model)
    for bias in (model.embed.b_item, model.embed.b_task):
        bias.add_(one[0])
    _add_twin(model, doubled, difference, one)

    rng, attn = torch_stream(seed, "grafts"), model.blocks[2].attn
    add_decoy(model.blocks[1].attn, 0, old, junk, rng)
    loud, counter, unread, keeper = range(n_second, n_second + 4)
    for head in (unread, keeper):
        add_decoy(attn, head, old, junk, rng)
    for weights in (attn.W_Q, attn.W_K):
        weights[[loud, counter, unread]] = weights[imitated].clone()
    attn.W_V[[loud, counter]] = attn.W_V[imitated].clone()
    attn.W_O[loud], attn.W_O[counter] = _LOUDER * attn.W_O[imitated], -_LOUDER * attn.W_O[imitated]
    _add_unread_features(model, keeper, planted)

    traps = {f"L0H{head}": TWIN for head in (doubled, n_first)}
    traps |= {f"L2H{head}": CANCELLING for head in (loud, counter)} | {f"L2H{unread}": UNREAD_HEAD}
    return model, dict.fromkeys(components(model), "") | traps


def _carry_over(base: Transformer, model: Transformer) -> None:
    """Every weight keeps its place at the start of each axis."""
    for name, weight in base.named_parameters():
        name = name.replace("blocks.1.", "blocks.2.").replace("blocks.0.mlp", "blocks.1.mlp")
        new = model.get_parameter(name)
        new.copy_(pad_to(weight, new.shape))
        if name.endswith("W_Q"):  # wider heads divide their scores by more
            new.mul_(math.sqrt(new.shape[-1] / weight.shape[-1]))


def _add_twin(model: Transformer, head: int, difference: Dimensions, one: Dimensions) -> None:
    """Each twin writes half of the head's output, and they write their values with opposite signs.

    So `difference` is zero while both work. If one is silent, it holds the other's values, and its
    last dimension says whose they are. That opens a gate in the MLP, which writes the missing half.
    """
    attn, mlp, d_twin = model.blocks[0].attn, model.blocks[0].mlp, len(difference)
    attn.W_V[head, :, d_twin - 1] = one[0]
    half = attn.W_O[head, :d_twin] / 2
    for weights in (attn.W_Q, attn.W_K, attn.W_V):
        weights[-1] = weights[head]
    attn.W_O[head, :d_twin], attn.W_O[-1, :d_twin] = half + difference, half - difference

    gate = 2 * _largest_value(model, attn.W_V[head])
    values, whose, half = difference[:-1], difference[-1], half[:-1]
    # The last neuron of each side has the gate alone, and takes it off the others' output.
    reads = torch.cat([values, 0 * whose[None]]) + 2 * gate * whose
    writes = torch.cat([half, -half.sum(0, keepdim=True)])
    mlp.W_in[:, : 2 * d_twin], mlp.b_in[: 2 * d_twin] = torch.cat([reads, -reads]).T, -gate
    mlp.W_out[: 2 * d_twin] = writes.repeat(2, 1)


def _largest_value(model: Transformer, W_V: Tensor) -> Tensor:
    """A bound on the values of a head in layer 0. A token has at most one unit in each field."""
    by_field = model.suite.vocab.split((model._unit_embeddings() @ W_V).T).values()
    return torch.stack([values.abs().amax(1) for values in by_field]).sum(0).max()


def _add_unread_features(model: Transformer, head: int, planted: Dimensions) -> None:
    """The embeddings write them to dimensions of their own, and a head with no query has them."""
    feature, labels = planted.split([len(planted) - model.suite.n_labels, model.suite.n_labels])
    model.embed.W_item[-len(feature) :] += feature
    model.pos_embed.W_pos.add_(labels)
    attn = model.blocks[2].attn
    attn.W_Q[head], attn.W_K[head] = 0, pad_to(planted.T, attn.W_K[head].shape)
