"""Explain one step: observe what the model did there, then try repairs on each head."""

from collections.abc import Sequence
from numbers import Real

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyses.explain.explanation import Explanation
from interp.analyses.explain.mending import (
    check_healthy,
    healthy_copy,
    is_right_in,
    list_repairs,
    try_repairs,
)
from interp.analyses.explain.mistakes import describe_step
from interp.analyses.explain.observing import (
    attribute_margins,
    compare_fields,
    read_attention,
    score_steps,
)
from interp.analyses.explain.one_row import RowRunner
from interp.analyses.explain.repairs import Step, step_positions
from interp.errors import InputError
from interp.limits import check_whole
from interp.model.inputs import Lists, as_batch
from interp.model.sites import find_heads, heads
from interp.model.transformer import Transformer
from interp.tasks import Batch


@torch.no_grad()
def explain(
    model: Transformer,
    batch: Lists,
    row: int = 0,
    *,
    step: int | None = None,
    healthy: Transformer | None = None,
    confidence: float = 0.9,
) -> Explanation:
    """What the model did at one step of one row, and which single head's repair mends it.

    A repair changes one head's attention at this one step, and the model is run again. It mends the
    step if the wanted token is then predicted, with a probability of at least `confidence`.
    docs/explaining.md defines the repairs, and says what one that mends does and does not show.

    Args:
        model: The model. Hooks and interventions that are on stay on.
        batch: The batch that holds the row, or text such as "copy: red circle solid, ...". It runs
            under teacher forcing, which up to a row's first wrong step is free decoding too.
        row: The row's number.
        step: The place in the answer. Its items count from 0, the task token before them is -1,
            and EOS comes last. By default the first wrong step, or else the least probable one.
        healthy: A model of the same suite and architecture, from which to patch each head, as one
            more repair. If `model` has hooks or interventions, it defaults to `model` without.
        confidence: The probability that a repair must give the wanted token. Many mistakes are
            near ties, which any nudge may flip. With 0, flipping is enough.

    Returns:
        An explanation, which prints, shows in a notebook, and holds its parts as tables.

    Raises:
        InputError: For a row or step that does not exist, a `healthy` model of another kind, or a
            model that gives other logits each time it runs.

    Examples:
        >>> import interp
        >>> model = interp.constructed_model()
        >>> model.blocks[0].attn.W_K.data[0] = 0  # L0H0 can no longer find the task token
        >>> explanation = interp.explain(model, model.suite.sample(1, length=5), row=0)
        >>> explanation.head, explanation.uses_answer
        ('L0H0', False)
    """
    batch = as_batch(model, batch, one_each=True)
    row = _check_index("row", row, range(len(batch)), "This batch")
    if step is not None:
        step = _check_index("step", step, list(step_positions(batch[row])), f"Row {row}")
    if not isinstance(confidence, Real) or not 0 <= confidence < 1:
        raise InputError(f"confidence must be at least 0 and below 1, not {confidence!r}.")
    if healthy is not None:
        check_healthy(model, healthy)

    runner = RowRunner(model, batch, row)
    logits = runner.repeatable_logits()
    by_step = score_steps(model, batch[row], logits)
    chosen = Step.of(model, batch, row, _step_to_explain(by_step) if step is None else step)
    fields = compare_fields(model, chosen, logits[chosen.pos])
    is_right = bool(fields["right"].all())

    sites = find_heads(model, heads(model))
    healthy = None if is_right else healthy_copy(model, healthy)
    repairs = [] if is_right else list_repairs(runner, chosen, sites, healthy)
    return Explanation(
        row=row,
        step=chosen.number,
        task=batch[row].rows["task"][0],
        intervention=model.intervention,
        confidence=float(confidence),
        steps=by_step,
        summary=_summary(batch[row], chosen, logits[chosen.pos]),
        healthy_is_wrong=healthy is not None and not is_right_in(healthy, chosen),
        fields=fields,
        attention=read_attention(runner, chosen, sites),
        added=attribute_margins(runner, chosen, fields),
        repairs=try_repairs(runner, repairs, float(confidence)),
        _tried={(repair.head, repair.name): repair for repair in repairs},
    )


def _summary(row: Batch, step: Step, logits: Float[Tensor, " unit"]) -> str:
    answer, place = row.tokens[0, step.prompt_size :].tolist(), len(step.tokens) - step.prompt_size
    return describe_step(row.suite.vocab, answer, place, int(row.suite.best_tokens(logits)))


def _check_index(name: str, index: int, known: Sequence[int], owner: str) -> int:
    if check_whole(name, index, least=known[0]) > known[-1]:
        choices = f"from {known[0]} to {known[-1]}"
        raise InputError(f"{owner} has no {name} {index}. Choose one {choices}.")
    return int(index)


def _step_to_explain(steps: pd.DataFrame) -> int:
    """The first wrong step, or if none is wrong, the least sure one."""
    if steps["right"].all():
        return int(steps["probability"].idxmin())
    return int(steps["right"].idxmin())
