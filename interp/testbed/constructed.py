"""The carry, written down as weights, so that the model's circuit is known.

1. L0H0 attends to the task token, and copies the task to every position.
2. L0MLP writes, for each rank of the task's sort keys, the values that the next item may have.
3. Layer 1 has a head for each rank. It attends to the first item that ties with the current one on
   the earlier ranks and comes after it on this one, or else rests on EOS.
4. Each copies its item, three times as loud as the rank before, so the finest that found one wins.
"""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from interp import limits
from interp.errors import InputError, check_type
from interp.model.architecture import Architecture
from interp.model.sites import components
from interp.model.transformer import Transformer
from interp.seeds import torch_stream
from interp.tasks import Suite, Task
from interp.tasks.sort_keys import check_can_compare, column_of, sort_keys
from interp.testbed import wiring
from interp.testbed.wiring import MARGIN, UnitDirections

# A key's score counts through all orders of items, and float32 must tell each from the next.
_MOST_ORDERS, _MOST_RANKS = 50_000, 8
_JUNK = 4


def constructed_model(seed: int = 0, *, suite: Suite | None = None) -> Transformer:
    """Build a model whose weights are written down, and which gets every whole answer right.

    `model.roles` says what each head and MLP does. A task uses one head for each of its sort keys,
    the head that "reads the task", and the MLP that "writes the queries" of those heads.

    Args:
        seed: Draws the decoys and a rotation of the stream. With a `suite` it shuffles the heads.
        suite: Any whose tasks are lists of sort keys. By default the model copies and reverses up
            to 16 items, by L0H0 (task_token), L0MLP and L1H1 (next_item).

    Returns:
        The model, in eval mode. It has no norms, and an output projection.

    Raises:
        InputError: For a task that is a function, selects, or needs the input order of a suite
            without labels. Or if float32 cannot hold a task: if it has over 8 keys, or if their
            numbers of values multiply to over 50,000. Or if the model would be too large.

    Examples:
        >>> constructed_model().roles["L1H1"]
        'key 1'
    """
    if isinstance(seed, Suite):
        raise InputError("Pass the suite by name, as in constructed_model(suite=suite).")
    model = written_model(
        Suite(tasks=["copy", "reverse"], n_labels=16) if suite is None else suite, seed
    )
    names = wiring.rotate_and_shuffle(model, seed, shuffle=suite is not None)
    working = {f"L1H{rank}": f"key {rank}" for rank in range(1, model.architecture.heads[1])}
    working["L0MLP"] = "writes the queries"
    if model.suite.task_tokens:
        working["L0H0"] = "reads the task"
    model.roles = dict.fromkeys(components(model), "decoy")
    model.roles |= {names[part]: role for part, role in working.items()}
    return model


@torch.no_grad()
def written_model(suite: Suite, seed: int) -> Transformer:
    """In float64, with a dimension for each meaning and the heads in the order of their ranks."""
    check_type(suite, Suite, "an interp.Suite")
    stream = _Stream(suite)
    model = wiring.blank_model(suite, stream.architecture, "constructed")
    wiring.embed_units(model, stream.token)
    for step in (_read_task, _write_queries, _find_next_items, _unembed):
        step(model, stream)
    _add_decoys(model, stream, torch_stream(seed, "decoys"))
    return model


class _Stream:
    """The stream's directions, by meaning."""

    def __init__(self, suite: Suite) -> None:
        vocab = suite.vocab
        self.keys = [_checked_keys(suite, task) for task in suite.tasks]
        key_sizes = [[vocab.field_sizes[column_of(key)] for key in keys] for keys in self.keys]
        ranks = range(max(map(len, key_sizes)))
        # What a unit that is sought adds to a key's score: more than any place in the order takes.
        self.worth = [1 + max(math.prod(sizes[rank:]) for sizes in key_sizes) for rank in ranks]

        # The units of the token here, of the next one, and those that each rank's head looks for.
        by_unit = dict.fromkeys(["token", "copied", *ranks], vocab.n_units)
        sizes = {"task": len(suite.tasks), "junk": _JUNK} | by_unit
        heads = (2, len(ranks) + 1)
        width = wiring.width_for(sizes, heads)
        limits.check_size("The stream's width", width, limits.WIDTH, "Use fewer values or labels.")
        self.architecture = Architecture(
            heads=heads,
            d_model=width,
            d_mlp=sum(1 + sum(sizes) for sizes in key_sizes),
            encoding={"index": "learnable", "none": "none"}.get(suite.labels, "label"),
            norm="none",
            output_projection=True,
        )
        named = wiring.named_directions(sizes, width)
        self.task, self.junk, self.copied = named["task"], named["junk"], named["copied"]
        self.token = UnitDirections(vocab, named["token"])
        self.sought = [UnitDirections(vocab, named[rank]) for rank in ranks]


def _checked_keys(suite: Suite, task: Task) -> dict[str, int]:
    if task.selects:
        raise InputError(f"Task {task.name!r} selects items. Only sort keys can be written down.")
    if not (keys := sort_keys(suite, task)):
        raise InputError(f"Task {task.name!r} is a function. Only sort keys can be written down.")
    check_can_compare(suite, list(keys)[-1])
    orders = math.prod(suite.vocab.field_sizes[column_of(key)] for key in keys)
    if orders > _MOST_ORDERS or len(keys) > _MOST_RANKS:
        raise InputError(
            f"Task {task.name!r} has {len(keys)} keys that tell {orders:,} places apart, and "
            f"float32 holds {_MOST_RANKS} and {_MOST_ORDERS:,}. Use fewer values or labels."
        )
    return keys


def _read_task(model: Transformer, stream: _Stream) -> None:
    if model.suite.task_tokens:
        wiring.copy_the_task(model.blocks[0].attn, 0, stream.token, stream.task)
    else:
        for bias in (model.embed.b_item, model.embed.b_task):
            bias.add_(stream.task[0])


def _write_queries(model: Transformer, stream: _Stream) -> None:
    """Each neuron fires for one task and one thing about the current token."""
    mlp, token, neurons = model.blocks[0].mlp, stream.token, []
    # The token that the first answer item follows.
    start = token.tasks.sum(0) if model.suite.task_tokens else token.eos
    for task, keys in zip(stream.task, stream.keys, strict=True):
        by_rank = _units_in_order(model, keys)
        earliest = _preference_for_earliest(stream, by_rank)
        neurons.append((task + start, stream.sought[0].item + earliest))  # any item will do
        for rank, units in enumerate(by_rank):
            for place, unit in enumerate(units):
                later = stream.sought[rank].all[units[place + 1 :]].sum(0)
                ties = sum(finer.all[unit] for finer in stream.sought[rank + 1 :])
                writes = later + ties + earliest if rank == 0 else later + ties
                neurons.append((task + token.all[unit], writes))
    for neuron, (reads, writes) in enumerate(neurons):
        mlp.W_in[:, neuron], mlp.b_in[neuron], mlp.W_out[neuron] = 2 * reads, -3.0, writes


def _preference_for_earliest(stream: _Stream, by_rank: list[list[int]]) -> Float[Tensor, " d"]:
    """Each rank's head takes off an item's keys from that rank on, read as one number."""
    sizes, total = [len(units) for units in by_rank], torch.zeros_like(stream.token.one)
    for rank, units in enumerate(by_rank):
        places = torch.arange(len(units)).double() * math.prod(sizes[rank + 1 :])
        for sought, worth in zip(stream.sought[: rank + 1], stream.worth, strict=False):
            total -= places / worth @ sought.all[units]
    return total


def _find_next_items(model: Transformer, stream: _Stream) -> None:
    """A key is a token's own units. EOS scores just under the worst candidate."""
    attn, vocab, token = model.blocks[1].attn, model.suite.vocab, stream.token
    eos = vocab.fields["kind"].start + vocab.eos_kind
    for rank, (sought, worth) in enumerate(zip(stream.sought, stream.worth, strict=True)):
        queries, writes = worth * sought.all, 3**rank * stream.copied
        queries[eos] += (rank * worth + 1) * token.one
        if rank > 0:  # a finer head that rests says nothing
            writes[eos] = 0
        wiring.write_head(attn, rank + 1, MARGIN * queries, token.all, token.all, writes)


def _units_in_order(model: Transformer, keys: dict[str, int]) -> list[list[int]]:
    """For each key, the units of its values from the first in the answer to the last."""
    units, fields = list(range(model.suite.vocab.n_units)), model.suite.vocab.fields
    return [units[fields[column_of(key)]][::direction] for key, direction in keys.items()]


def _unembed(model: Transformer, stream: _Stream) -> None:
    """Answer with what was copied. After the first EOS, outshout that with the task."""
    model.W_U.copy_(MARGIN * stream.copied.T)
    if model.suite.task_tokens:
        tasks = model.suite.vocab.fields["kind"].start + torch.arange(len(stream.task))
        after_eos = 3 ** len(stream.sought) * stream.token.eos
        model.W_U[:, tasks], model.b_U[tasks] = MARGIN * (after_eos + stream.task).T, -MARGIN
    # A damaged model has ties, which rounding would break differently from one pass to the next.
    model.b_U.sub_(torch.linspace(0, 0.1, len(model.b_U)))


def _add_decoys(model: Transformer, stream: _Stream, rng: torch.Generator) -> None:
    """Two heads and an MLP with random weights, which write where nothing reads."""
    token, mlp = stream.token.all, model.blocks[1].mlp
    for attn, head in ((model.blocks[0].attn, 1), (model.blocks[1].attn, 0)):
        for weights in (attn.W_Q, attn.W_K, attn.W_V):
            drawn = torch.randn(len(token), weights.shape[-1], generator=rng, dtype=torch.float64)
            weights[head] = token.T @ drawn / 3
        attn.W_O[head, :_JUNK] = stream.junk
    mlp.W_in += token.T @ torch.randn(len(token), len(mlp.b_in), generator=rng).double()
    mlp.W_out += torch.randn(len(mlp.b_in), _JUNK, generator=rng).double() / 10 @ stream.junk
