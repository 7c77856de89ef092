"""A model whose weights are written down, not trained, so that its circuit is known.

It copies and reverses, with three working parts:

1. L0H0 attends to the task token, and writes the task at every position.
2. L0MLP has a neuron for each (task, label). It ranks the labels that may come next.
3. L1H1 attends to the best-ranked input item, or to EOS if none is left, and copies it.

L0H1, L1H0 and L1MLP are decoys: they have random weights, and write where nothing reads.
"""

import itertools

import torch
from jaxtyping import Float
from torch import Tensor

from interp.model.architecture import Architecture
from interp.model.transformer import Transformer
from interp.seeds import torch_stream
from interp.tasks import Suite

_LABELS, _D_HEAD = 16, 64
# Two dimensions hold plus and minus this. They fix the norms' scale, so the norms change little.
_BALLAST = 100.0
# The gap in attention score between the best key and the next, and in logit between values.
_MARGIN = 20.0


def constructed_model(seed: int = 0) -> Transformer:
    """Build a model with a known circuit, to check a method against.

    It copies and reverses up to 16 items, by L0H0 (task_token), L0MLP and L1H1 (next_item).

    Args:
        seed: Draws the weights of the other heads, which are decoys.

    Returns:
        The model, in eval mode.
    """
    suite = Suite(tasks=["copy", "reverse"], n_labels=_LABELS)
    architecture = Architecture(heads=(2, 2), d_model=2 * _D_HEAD, d_mlp=2 * _LABELS + 2)
    model = Transformer(suite, architecture)
    model.cfg.model_name = "constructed"
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        stream = _Stream(suite)
        for step in (_embed, _read_task, _rank_labels, _copy_next_item, _unembed):
            step(model, stream)
        _add_decoys(model, stream, torch_stream(seed, "decoys"))
    return model.eval()


class _Stream:
    """Named dimensions, as rows of the identity. Each head writes one half of them."""

    def __init__(self, suite: Suite) -> None:
        n_units, eye = suite.vocab.n_units, torch.eye(2 * _D_HEAD)
        sizes = [n_units, 2, _LABELS + 1, 2, 4, 1]
        first_half = eye[: sum(sizes)].split(sizes)
        second_half = eye[_D_HEAD:][: n_units + 5].split([n_units, 4, 1])
        # `token` has a dimension for each unit of the token here, and `copied` of the next one.
        self.token, self.task, self.wanted, ballast, first_junk, first_sink = first_half
        self.copied, second_junk, second_sink = second_half
        self.junk, self._sinks = (first_junk, second_junk), (first_sink, second_sink)
        self.ballast = _BALLAST * (ballast[0] - ballast[1])
        self.labels = self.token[suite.vocab.fields["label"]]
        self.kinds = self.token[suite.vocab.fields["kind"]]

    def write(
        self, rows: Float[Tensor, "row d_model"], half: int = 0
    ) -> Float[Tensor, "row d_model"]:
        """`rows`, made to sum to zero, so that a norm's centring leaves them alone."""
        return rows - rows.sum(1, keepdim=True) * self._sinks[half]


def _embed(model: Transformer, stream: _Stream) -> None:
    model.embed.W_item.add_(stream.write(stream.token[: len(model.embed.W_item)]))
    model.embed.b_item.add_(stream.write(stream.kinds[-1:])[0] + stream.ballast)
    model.embed.W_task.add_(stream.write(stream.kinds[:-1]))
    model.embed.b_task.add_(stream.ballast)
    model.pos_embed.W_pos.add_(stream.write(stream.labels))
    for block in model.blocks:
        block.ln1.w += stream.ballast.square().mean().sqrt()
        block.ln2.w += block.ln1.w


def _read_task(model: Transformer, stream: _Stream) -> None:
    attn, task_tokens = model.blocks[0].attn, stream.kinds[:2]
    attn.W_Q[0, :, 0] = stream.kinds.sum(0) * _MARGIN * attn.attn_scale
    attn.W_K[0, :, 0] = task_tokens.sum(0)
    attn.W_V[0] = (task_tokens.T @ stream.write(stream.task))[:, :_D_HEAD]


def _rank_labels(model: Transformer, stream: _Stream) -> None:
    """A task token stands for a label just before the first one, or just after the last."""
    mlp, labels = model.blocks[0].mlp, torch.arange(_LABELS)
    cases = itertools.product(enumerate((1, -1)), [*range(_LABELS), None])
    for neuron, ((task, direction), label) in enumerate(cases):
        token = stream.kinds[task] if label is None else stream.labels[label]
        mlp.W_in[:, neuron], mlp.b_in[neuron] = 2 * (token + stream.task[task]), -3.0
        current = (-1, _LABELS)[task] if label is None else label
        distance = direction * (labels - current)
        ranks = torch.cat([(_LABELS + 2 - distance) * (distance > 0), torch.ones(1)])  # EOS is last
        mlp.W_out[neuron] = stream.write(ranks[None] / _LABELS @ stream.wanted)[0]


def _copy_next_item(model: Transformer, stream: _Stream) -> None:
    attn, eos = model.blocks[1].attn, stream.kinds[2:3]
    attn.W_Q[1, :, : _LABELS + 1] = stream.wanted.T * _LABELS * _MARGIN * attn.attn_scale
    attn.W_K[1, :, : _LABELS + 1] = torch.cat([stream.labels, eos]).T
    attn.W_V[1] = (stream.token.T @ stream.write(stream.copied, half=1))[:, _D_HEAD:]


def _unembed(model: Transformer, stream: _Stream) -> None:
    """Answer with what was copied. After the first EOS, answer with the task."""
    model.W_U.copy_(_MARGIN * stream.copied.T)
    tasks = model.suite.vocab.fields["kind"].start + torch.arange(2)
    model.W_U[:, tasks] = _MARGIN * (3 * stream.kinds[2] + stream.task).T
    model.b_U[tasks] = -_MARGIN


def _add_decoys(model: Transformer, stream: _Stream, rng: torch.Generator) -> None:
    def reading(width: int) -> Float[Tensor, "d_model width"]:
        return stream.token.T @ torch.randn(len(stream.token), width, generator=rng) / 3

    for layer, head in ((0, 1), (1, 0)):
        attn, half = model.blocks[layer].attn, slice(head * _D_HEAD, (head + 1) * _D_HEAD)
        attn.W_Q[head], attn.W_K[head] = reading(_D_HEAD), reading(_D_HEAD)
        attn.W_V[head] = (reading(4) @ stream.write(stream.junk[head], head))[:, half]
    mlp = model.blocks[1].mlp
    mlp.W_in += reading(len(mlp.b_in))
    mlp.W_out += stream.write(torch.randn(len(mlp.b_in), 4, generator=rng) / 10 @ stream.junk[0])
