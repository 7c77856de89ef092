"""One step of a model's own answer, with a line from each head to the tokens that it attends to."""

from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Float

from interp.tasks import Suite
from interp.views.pages.lists import Cell, cells
from interp.views.pages.view import render

LEAST_ATTENTION_DRAWN = 0.03
_MOST_COLUMNS = 13
_DRAWN_WIDTH, _WORDS_WIDTH, _HEAD_WIDTH = 80, 110, 70  # pixels


def draw_step(
    suite: Suite,
    tokens: Sequence[int],
    wanted: int,
    attention: dict[str, Float[np.ndarray, " key"]],
    off: Collection[str],
) -> str:
    """HTML for the last of `tokens`, which the model wrote where `wanted` was due.

    `attention` is each head's, from the token before that. The heads in `off` get no lines.
    """
    prompt_size = list(tokens).index(suite.vocab.eos) + 1
    shown = [cell | {"mark": ""} for cell in cells(suite, tokens)]
    shown[-1] |= {"mark": "written", "wrong": tokens[-1] != wanted}
    if wanted >= suite.vocab.first_item:
        shown[tokens.index(wanted)]["mark"] = "wanted"
    keys = {
        head: [] if head in off else np.flatnonzero(weights >= LEAST_ATTENTION_DRAWN).tolist()
        for head, weights in attention.items()
    }
    needed = {pos for pos, cell in enumerate(shown) if cell["mark"]} | {0, len(tokens) - 2}
    needed = needed.union(*keys.values())
    prompt = _columns(range(prompt_size), needed)
    answer = _columns(range(prompt_size, len(tokens)), needed)

    def look(head: str, pos: int) -> dict[str, object]:
        column = (prompt if pos < prompt_size else answer).index(pos)
        weight = float(attention[head][pos])
        return {"pos": pos, "in_prompt": pos < prompt_size, "column": column, "weight": weight}

    def row(columns: list[int | None]) -> list[Cell | None]:
        return [None if pos is None else shown[pos] for pos in columns]

    heads = [
        {"name": head, "is_off": head in off, "looks": [look(head, pos) for pos in keys[head]]}
        for head in attention
    ]
    width = _DRAWN_WIDTH if any(cell["look"] for cell in shown) else _WORDS_WIDTH
    columns = max(len(prompt), len(answer), len(heads) * _HEAD_WIDTH // width + 1)
    rows = {"prompt": row(prompt), "answer": row(answer)}
    return render("step.html", heads=heads, columns=columns, width=width, **rows)


def _columns(positions: range, needed: set[int]) -> list[int | None]:
    """Of many positions, only those that are needed. None stands for each run of the others."""
    if len(positions) <= _MOST_COLUMNS:
        return list(positions)
    columns: list[int | None] = []
    for pos in positions:
        if pos in needed:
            columns.append(pos)
        elif columns[-1:] != [None]:
            columns.append(None)
    return columns
