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

from interp.errors import InputError, check_type
from interp.model.architecture import Architecture
from interp.model.sites import components
from interp.model.transformer import Transformer
from interp.seeds import torch_stream
from interp.tasks import Suite, Task
from interp.tasks.sort_keys import check_can_compare, column_of, sort_keys
from interp.testbed.wiring import add_decoy, blank_model, named_dimensions, rotate_and_shuffle

# The gap in attention score between the best key and the next, and in logit between values.
_MARGIN = 20.0
# A key's score counts through all orders of items, and float32 must tell each from the next.
_MOST_ORDERS, _MOST_RANKS = 50_000, 8
_JUNK = 4

TASK_HEAD, QUERIES, DECOY = "reads the task", "writes the queries", "decoy"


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
            numbers of values multiply to over 50,000.

    Examples:
        >>> constructed_model().roles["L1H1"]
        'key 1'
    """
    if isinstance(seed, Suite):
        raise InputError("Pass the suite by name, as in constructed_model(suite=suite).")
    model = written_model(
        Suite(tasks=["copy", "reverse"], n_labels=16) if suite is None else suite, seed
    )
    names = rotate_and_shuffle(model, seed, shuffle=suite is not None)
    roles = {names[part]: role for part, role in written_roles(model).items()}
    model.roles = {part: roles[part] for part in components(model)}
    return model


def written_roles(model: Transformer) -> dict[str, str]:
    """Before any shuffling."""
    ranks = {f"L1H{rank}": f"key {rank}" for rank in range(1, model.architecture.heads[1])}
    working = {"L0H0": TASK_HEAD} if model.suite.task_tokens else {}
    return dict.fromkeys(components(model), DECOY) | working | {"L0MLP": QUERIES} | ranks


@torch.no_grad()
def written_model(suite: Suite, seed: int) -> Transformer:
    """In float64, with a dimension for each meaning and the heads in the order of their ranks."""
    check_type(suite, Suite, "an interp.Suite")
    stream = _Stream(suite)
    encoding = {"index": "learnable", "none": "none"}.get(suite.labels, "label")
    architecture = Architecture(
        heads=(2, stream.n_ranks + 1),
        d_model=stream.width,
        d_mlp=sum(1 + sum(sizes) for sizes in stream.sizes),
        encoding=encoding,
        norm="none",
        output_projection=True,
    )
    model = blank_model(suite, architecture, "constructed")
    for step in (_embed, _read_task, _write_queries, _find_next_items, _unembed):
        step(model, stream)
    rng = torch_stream(seed, "decoys")
    for layer, head in ((0, 1), (1, 0)):
        add_decoy(model.blocks[layer].attn, head, stream.token, stream.junk, rng)
    mlp = model.blocks[1].mlp
    mlp.W_in += (
        stream.token.T @ torch.randn(len(stream.token), len(mlp.b_in), generator=rng).double()
    )
    mlp.W_out += torch.randn(len(mlp.b_in), _JUNK, generator=rng).double() / 10 @ stream.junk
    return model


class _Stream:
    """The stream's dimensions by meaning, as rows of the identity."""

    def __init__(self, suite: Suite) -> None:
        vocab = suite.vocab
        self.keys = [_checked_keys(suite, task) for task in suite.tasks]
        self.sizes = [[vocab.field_sizes[column_of(key)] for key in keys] for keys in self.keys]
        self.n_ranks = max(map(len, self.sizes))
        # What a unit that is sought adds to a key's score: more than any place in the order takes.
        self.worth = [
            1 + max(math.prod(sizes[rank:]) for sizes in self.sizes) for rank in range(self.n_ranks)
        ]
        sizes = [len(suite.tasks), _JUNK, *[vocab.n_units] * (2 + self.n_ranks)]
        multiple = math.lcm(2, self.n_ranks + 1)
        self.width = multiple * math.ceil(sum(sizes) / multiple)
        # `token` has a dimension for each unit of the token here, `copied` for those of the next
        # one, and `sought` for those that each rank's head looks for.
        self.task, self.junk, self.token, self.copied, *self.sought = named_dimensions(
            self.width, sizes
        )
        kinds = self.token[vocab.fields["kind"]]
        self.one, self.eos, self.task_tokens = kinds.sum(0), kinds[-2], kinds[:-2]
        # The token that the first answer item follows.
        self.start = self.task_tokens.sum(0) if suite.task_tokens else self.eos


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


def _embed(model: Transformer, stream: _Stream) -> None:
    fields = model.suite.vocab.fields
    model.embed.W_item.add_(stream.token[: fields["label"].start])
    model.embed.W_task.add_(stream.token[fields["kind"]][:-1])
    model.embed.b_item.add_(stream.token[-1])
    if model.architecture.has_labels:
        model.pos_embed.W_pos.add_(stream.token[fields["label"]])


def _read_task(model: Transformer, stream: _Stream) -> None:
    attn, n_tasks = model.blocks[0].attn, len(stream.task)
    if not model.suite.task_tokens:
        for bias in (model.embed.b_item, model.embed.b_task):
            bias.add_(stream.task[0])
        return
    # Twice the usual margin, because any leak is multiplied by the number of orders.
    attn.W_Q[0, :, 0] = stream.one * 2 * _MARGIN * attn.attn_scale
    attn.W_K[0, :, 0] = stream.task_tokens.sum(0)
    attn.W_V[0, :, :n_tasks], attn.W_O[0, :n_tasks] = stream.task_tokens.T, stream.task


def _write_queries(model: Transformer, stream: _Stream) -> None:
    """Each neuron fires for one task and one thing about the current token."""
    mlp, neurons = model.blocks[0].mlp, []
    for task, keys in zip(stream.task, stream.keys, strict=True):
        by_rank = _units_in_order(model, keys)
        earliest = _preference_for_earliest(stream, by_rank)
        neurons.append((task + stream.start, stream.sought[0][-1] + earliest))  # any item will do
        for rank, units in enumerate(by_rank):
            for place, unit in enumerate(units):
                later = stream.sought[rank][units[place + 1 :]].sum(0)
                ties = sum(finer[unit] for finer in stream.sought[rank + 1 :])
                neurons.append((task + stream.token[unit], later + ties + earliest * (rank == 0)))
    for neuron, (reads, writes) in enumerate(neurons):
        mlp.W_in[:, neuron], mlp.b_in[neuron], mlp.W_out[neuron] = 2 * reads, -3.0, writes


def _preference_for_earliest(stream: _Stream, by_rank: list[list[int]]) -> Float[Tensor, " d"]:
    """Each rank's head takes off an item's keys from that rank on, read as one number."""
    sizes, total = [len(units) for units in by_rank], 0 * stream.one
    for rank, units in enumerate(by_rank):
        places = torch.arange(len(units)).double() * math.prod(sizes[rank + 1 :])
        for sought, worth in zip(stream.sought[: rank + 1], stream.worth, strict=False):
            total -= places / worth @ sought[units]
    return total


def _find_next_items(model: Transformer, stream: _Stream) -> None:
    """A key is a token's own units. EOS scores just under the worst candidate."""
    attn, n_units = model.blocks[1].attn, len(stream.token)
    eos = n_units - 2
    for rank, (sought, worth) in enumerate(zip(stream.sought, stream.worth, strict=True)):
        head, queries = rank + 1, worth * sought
        queries[eos] += (rank * worth + 1) * stream.one
        attn.W_Q[head, :, :n_units] = queries.T * _MARGIN * attn.attn_scale
        attn.W_K[head, :, :n_units] = attn.W_V[head, :, :n_units] = stream.token.T
        attn.W_O[head, :n_units] = 3**rank * stream.copied
        if rank > 0:  # a finer head that rests says nothing
            attn.W_O[head, eos] = 0


def _units_in_order(model: Transformer, keys: dict[str, int]) -> list[list[int]]:
    """For each key, the units of its values from the first in the answer to the last."""
    units, fields = list(range(model.suite.vocab.n_units)), model.suite.vocab.fields
    return [units[fields[column_of(key)]][::direction] for key, direction in keys.items()]


def _unembed(model: Transformer, stream: _Stream) -> None:
    """Answer with what was copied. After the first EOS, outshout that with the task."""
    model.W_U.copy_(_MARGIN * stream.copied.T)
    if model.suite.task_tokens:
        tasks = model.suite.vocab.fields["kind"].start + torch.arange(len(stream.task))
        model.W_U[:, tasks] = _MARGIN * (3**stream.n_ranks * stream.eos + stream.task).T
        model.b_U[tasks] = -_MARGIN
    # A damaged model has ties, which rounding would break differently from one pass to the next.
    model.b_U.sub_(torch.linspace(0, 0.1, len(model.b_U)))
