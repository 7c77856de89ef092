"""Two models side by side in one stream, and a gate that lets the task choose one of them.

| layer | heads | MLP |
|---|---|---|
| 0 | couriers, which each fetch a field of the token | counts their votes, and embeds the token |
| 1 | the members' first heads, and one that reads the task | the members' first MLPs |
| 2 | the members' second heads | their second MLPs, and the gate |

The couriers are the traps. A vote counts in full or not at all, so a lone courier is needed and has
no gradient. Of three that fetch one field, any two are enough.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from interp.model.layers import MLP
from interp.model.transformer import Transformer
from interp.seeds import stream
from interp.testbed import wiring
from interp.testbed.wiring import MARGIN, Directions, UnitDirections

# This share of a member's logits leaks past the gate, so that an unused head has some effect. They
# are scrambled, or it could stand in for a used one.
_LEAK = 0.02
# More than any logit or neuron of a member's reaches.
_LARGE = 200.0
# A vote rises from nothing to full between these shares of the couriers.
_FEW, _MOST = 0.4, 0.6

# What some neurons read, the bias that they share or each have, and what they write.
Neurons = tuple[Directions, Tensor | float, Directions]


class Courier(NamedTuple):
    member: int
    field: str


@torch.no_grad()
def gated_model(
    members: Sequence[Transformer], gate: dict[str, int], couriers: Sequence[Courier]
) -> Transformer:
    """In float64. `gate` has the member that serves each task, and no field serves both members.

    The two members share a suite and an architecture, with two layers and no norms.
    """
    suite, each = members[0].suite, members[0].architecture
    vocab, heads = suite.vocab, (len(couriers), 2 * each.heads[0] + 1, 2 * each.heads[1])
    sizes = {"token": vocab.n_units, "votes": vocab.fields["kind"].start, "gate": 1}
    sizes |= {"member 0": each.d_model, "member 1": each.d_model, "logits": vocab.n_units}
    width = wiring.width_for(sizes, heads)
    d_mlp = max(4 * vocab.n_units, 2 * (each.d_mlp + vocab.n_units + 1))
    architecture = each.replace(heads=heads, d_model=width, d_mlp=d_mlp)
    model = wiring.blank_model(suite, architecture, "testbed")
    named = wiring.named_directions(sizes, width)
    token, votes, logits = UnitDirections(vocab, named["token"]), named["votes"], named["logits"]

    wiring.embed_units(model, token)
    _add_couriers(model, couriers, token, votes)
    # Each member has one sign of the gate's direction, so without that head both are shut.
    opens = [named["gate"][0], -named["gate"][0]]
    serving = torch.stack([opens[gate[task]] for task in suite.task_names])
    wiring.copy_the_task(model.blocks[1].attn, heads[1] - 1, token, serving)
    scrambling = torch.tensor(stream(0, "leak").normal(size=(vocab.n_units, vocab.n_units)))
    model.W_U.add_(logits.T)

    counting, first, last = [], [], []
    for index, member in enumerate(member.copy().double() for member in members):
        own, mlp = named[f"member {index}"], member.blocks[0].mlp
        fetched = [courier.field for courier in couriers if courier.member == index]
        counting += _count_votes(member, own, token, votes, fetched)
        _copy_heads(model, member, own, index)
        first.append((mlp.W_in.T @ own, mlp.b_in, mlp.W_out @ own))
        model.blocks[1].mlp.b_out += mlp.b_out @ own
        last += _behind_the_gate(member, own, token.one - opens[index], logits)
        model.W_U.add_(_LEAK * own.T @ member.W_U @ scrambling / vocab.n_units**0.5)
    for block, neurons in zip(model.blocks, (counting, first, last), strict=True):
        _write_neurons(block.mlp, neurons)
    return model


def places_of(member: Transformer, index: int) -> dict[str, str]:
    """What stands in the gated model for each sender and receiver of a member's."""
    places = {"embed": "L0MLP", "L0MLP": "L1MLP", "L1MLP": "L2MLP"}
    for layer, n_heads in enumerate(member.architecture.heads):
        for head in range(n_heads):
            places[f"L{layer}H{head}"] = f"L{layer + 1}H{index * n_heads + head}"
    return places


def _add_couriers(
    model: Transformer, couriers: Sequence[Courier], token: UnitDirections, votes: Directions
) -> None:
    """Each attends to the tokens that share its field's value, and votes for that value.

    Its keys and values hold every field, and only its queries and its output pick one.
    """
    reads = torch.vstack([token.all[: len(votes)], token.one - token.item])
    for head, courier in enumerate(couriers):
        units = model.suite.vocab.fields[courier.field]
        queries, writes = torch.zeros_like(reads), torch.zeros_like(reads)
        queries[units], writes[units] = reads[units], votes[units] / couriers.count(courier)
        queries[-1] = reads[-1]  # a token that is no item attends to its like, and has no vote
        wiring.write_head(model.blocks[0].attn, head, MARGIN * queries, reads, reads, writes)


def _count_votes(
    member: Transformer, own: Directions, token: UnitDirections, votes: Tensor, fields: list[str]
) -> list[Neurons]:
    """Write the member's embedding of each unit that wins. Only `fields` are put to a vote."""
    reads = token.all.clone()
    for units in (member.suite.vocab.fields[field] for field in fields):
        reads[units] = votes[units]
    writes = member.unit_embeddings @ own / (_MOST - _FEW)
    return [(reads, -_FEW, writes), (reads, -_MOST, -writes)]


def _copy_heads(model: Transformer, member: Transformer, own: Directions, index: int) -> None:
    for block, old in zip(model.blocks[1:], (block.attn for block in member.blocks), strict=True):
        for head in range(old.n_heads):
            q, k, v = (weights[head].T @ own for weights in (old.W_Q, old.W_K, old.W_V))
            place = index * old.n_heads + head
            wiring.write_head(block.attn, place, q / old.attn_scale, k, v, old.W_O[head] @ own)


def _behind_the_gate(
    member: Transformer, own: Directions, is_shut: Tensor, logits: Directions
) -> list[Neurons]:
    """The member's last MLP and its unembedding, as neurons that a shut gate silences.

    A logit passes its ReLU with `_LARGE` added, and one more neuron takes that off again.
    """
    mlp, silence = member.blocks[1].mlp, -2 * _LARGE * is_shut
    constant = (mlp.b_out @ member.W_U + member.b_U) @ logits / _LARGE - logits.sum(0)
    return [
        (mlp.W_in.T @ own + silence, mlp.b_in, mlp.W_out @ member.W_U @ logits),
        (member.W_U.T @ own + silence, _LARGE, logits),
        (silence[None], _LARGE, constant[None]),
    ]


def _write_neurons(mlp: MLP, neurons: list[Neurons]) -> None:
    start = 0
    for reads, bias, writes in neurons:
        places = slice(start, start + len(reads))
        mlp.W_in[:, places], mlp.b_in[places], mlp.W_out[places] = reads.T, bias, writes
        start = places.stop
