"""Which head the model follows, tested by editing the last layer's attention patterns.

The hypothesis is that the loudest wins. Every head copies what it attends to, a finer key's heads
write more loudly, and a head without a candidate rests on a token that writes little. Its rival is
that the model knows which key decides a step, and listens to that key's heads alone.
"""

from collections.abc import Callable, Iterator, Sequence

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import interp
from experiments.mechanism.division import HeadsByKey
from experiments.mechanism.steps import Steps, last_heads, last_hook
from interp.seeds import torch_stream

REST, WAKE, DISTRACT, AMPLIFY = "rest", "wake", "distract", "amplify"
_COLUMNS = {"task": str, "sequence": int, "test": str, "gain": float, "coarser": str, "finer": str}
_COLUMNS |= {"follows": bool, "stays": bool}

Change = Callable[[Float[Tensor, "step head key"]], Float[Tensor, "step head key"]]


def interventions(
    model: interp.Transformer, steps: Steps, serving: HeadsByKey, gains: Sequence[float], seed: int
) -> pd.DataFrame:
    """A line per `test` and step: whether the output `follows` the item below, or `stays` right.

    Each test takes two neighbouring keys, `coarser` and `finer`.

    - "rest": the finer key decides, and its heads are kept to EOS and the task tokens. The item is
      the one that would come next if that key had no candidate.
    - "wake": the coarser key decides, and the finer heads are pointed at a random wrong item.
    - "distract": the finer key decides, and the coarser heads are pointed at a random wrong item.
    - "amplify": the finer key decides, and the coarser heads' output is multiplied by `gain`. The
      item is that of "rest".
    """
    tables = list(_tests(model, steps, serving, gains, seed))
    return (
        pd.concat(tables, ignore_index=True)
        if tables
        else pd.DataFrame(columns=_COLUMNS).astype(_COLUMNS)
    )


def without_last_mlp(model: interp.Transformer, steps: Steps, reference: Steps) -> pd.DataFrame:
    """Which steps stay `right` with the last MLP at its mean. The hypothesis gives it no part."""
    mlp = f"L{model.cfg.n_layers - 1}MLP"
    with interp.ablate(model, mlp, "mean", role="predicting", reference=reference.batch):
        return steps.table[["task", "sequence", "decided_by"]].assign(right=steps.right(model))


def _tests(
    model: interp.Transformer, steps: Steps, serving: HeadsByKey, gains: Sequence[float], seed: int
) -> Iterator[pd.DataFrame]:
    # The true order only scores the outcomes, and keeps the random item from being the right one.
    right = steps.where("next_item")
    wrong = steps.where("input_items") & ~right
    noise = torch.rand(wrong.shape, generator=torch_stream(seed, "wrong items"))
    decoy = (noise * wrong).argmax(1)
    at_decoy = torch.nn.functional.one_hot(decoy, wrong.shape[1]).float()[:, None]
    ranks = torch.tensor(steps.batch.layout["rank"][steps.table["row"]])

    def point(attention: Tensor) -> Tensor:
        return at_decoy.expand_as(attention)

    def rest(attention: Tensor) -> Tensor:
        resting = attention.clamp(min=1e-30) * steps.resting_places[:, None]
        return resting / resting.sum(-1, keepdim=True)

    for coarser, finer in zip(steps.keys, steps.keys[1:], strict=False):
        if not (serving[coarser] and serving[finer]):
            continue
        candidates = steps.candidates[coarser]
        carried = ranks.masked_fill(~candidates, ranks.max() + 1).argmin(1)
        could_carry = steps.decided_by(finer) & candidates.any(1)
        plan: list[tuple[str, float, str, Change, Tensor, Tensor]] = [
            (REST, 1, finer, rest, could_carry, carried),
            (WAKE, 1, finer, point, steps.decided_by(coarser), decoy),
            (DISTRACT, 1, coarser, point, steps.decided_by(finer), decoy),
            *((AMPLIFY, g, coarser, torch.tensor(g).mul, could_carry, carried) for g in gains),
        ]
        for test, gain, key, change, chosen, item in plan:
            outputs = _outputs(model, steps, serving[key], change)
            outcomes = {
                "follows": _is_item(model, steps, outputs, item).numpy(),
                "stays": _is_item(model, steps, outputs, right.int().argmax(1)).numpy(),
            }
            names = {"test": test, "gain": gain, "coarser": coarser, "finer": finer}
            yield steps.table[["task", "sequence"]].assign(**names, **outcomes)[chosen.numpy()]


@torch.no_grad()
def _outputs(
    model: interp.Transformer, steps: Steps, heads: list[str], change: Change
) -> Int[Tensor, "step field"]:
    """No step reads another's last layer, so all steps can be changed in one pass."""
    predicting = steps.batch.mask("predicting")
    indices = [last_heads(model).index(head) for head in heads]

    def hook(pattern: Tensor, hook: object) -> Tensor:
        attention, changed = steps.of_pattern(pattern), pattern.transpose(1, 2).clone()
        attention[:, indices] = change(attention[:, indices])
        changed[predicting] = attention
        return changed.transpose(1, 2)

    hooks = [(last_hook(model, "pattern"), hook)]
    logits = model.run_with_hooks(steps.batch.tokens, fwd_hooks=hooks)
    return model.suite.vocab.best_values(logits[predicting])


def _is_item(
    model: interp.Transformer,
    steps: Steps,
    outputs: Int[Tensor, "step field"],
    positions: Int[Tensor, " step"],
) -> Bool[Tensor, " step"]:
    """Whether each output has all the features and the label of the input item at a position."""
    items = steps.batch.tokens[torch.tensor(steps.table["row"].to_numpy()), positions]
    n_fields = len(model.suite.features) + model.architecture.has_labels
    return (outputs == model.suite.vocab.decode(items))[:, :n_fields].all(1)
