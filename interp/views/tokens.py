"""Tokens in circuitsvis, painted by a neuron, a latent or a probe."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from interp import limits
from interp.analyses import Activations
from interp.analyses.activations import check_collected
from interp.views import words
from interp.views.pages import View
from interp.views.token_texts import NOT_COLLECTED, Text, find_sequences, read_text
from interp.views.token_values import named_values

_MOST_ON_A_PAGE = 200_000


@dataclass(frozen=True, eq=False)
class Painting:
    """One neuron's, latent's or class's sequences, with NaN for a token that has no value."""

    name: str
    largest: float
    texts: list[Text]
    values: list[np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class TokenView(View):
    """circuitsvis's coloured tokens. They need no network, saved or in a notebook.

    Attributes:
        paintings: What is shown for each of the values.
        site: Where the activations were read, in words.
        intervention: What was being done to the model.
        n_sequences: How many there were to choose from.
        is_prose: Whether the tokens are pieces of text, which bring their own spaces.
    """

    title = "Tokens"
    template = "token_view.html"

    paintings: list[Painting]
    site: str
    intervention: str
    n_sequences: int
    is_prose: bool

    @property
    def table(self) -> pd.DataFrame:
        """A line per painted token: the values' `name`, `sequence`, `token` and `value`.

        `line` is the token's row of the activations, counted from 0.
        """
        lines = [
            (painting.name, text.title, line, token, value)
            for painting in self.paintings
            for text, values in zip(painting.texts, painting.values, strict=True)
            for token, line, value in zip(text.tokens, text.lines, values, strict=True)
            if line != NOT_COLLECTED
        ]
        return pd.DataFrame(lines, columns=["name", "sequence", "line", "token", "value"])

    @property
    def props(self) -> list[dict[str, object]]:
        """For the page: each painting, with its numbers to four digits."""
        return [
            {
                "name": painting.name,
                "largest": _rounded(painting.largest),
                "texts": [
                    {"title": text.title, "tokens": text.tokens, "values": list(map(_rounded, row))}
                    for text, row in zip(painting.texts, painting.values, strict=True)
                ],
            }
            for painting in self.paintings
        ]

    def __repr__(self) -> str:
        names = [painting.name for painting in self.paintings]
        listed = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
        return (
            f"TokenView({listed}; {len(self.paintings[0].texts)} of {self.n_sequences} sequences)"
        )


def view_tokens(
    acts: Activations, values: Any, *, top: int | None = 10, token: str | None = None
) -> TokenView:
    """Sequences whose tokens are painted by a neuron, a latent, a probe or any other number.

    Args:
        acts: From `collect`, `collect_text` or `Activations.from_arrays`, mapped or selected. With
            `collect`, the tokens that were left out are shown unpainted.
        values: A dimension of `acts`, or a list of them. A `Probe`, for each class's probability or
            a regression's prediction. A column of `acts.meta`, by name. An array or a tensor with
            a number or a row for each activation, or a Series or DataFrame, which goes by index.
            Or a dict of any of these. NaN is left unpainted.
        top: If there are more sequences than this, each of the values shows those in which it is
            furthest from zero. None shows all, in order.
        token: The column of `acts.meta` to show as the tokens, if not "token" or the items.

    Returns:
        A view that shows in a notebook, and has `save(path)` and `table`.

    Raises:
        InputError: For values that do not fit `acts`, no column of tokens, or too large a page.

    Examples:
        >>> import interp
        >>> model = interp.load("six-task")
        >>> acts = interp.collect(model, model.suite.sample(5, 6), "blocks.0.mlp.hook_post")
        >>> interp.view_tokens(acts, [3, 7])
        TokenView(neuron 3, neuron 7; 10 of 30 sequences)
    """
    check_collected(acts)
    if top is not None:
        limits.check_whole("top", top)
    columns = named_values(acts, values)
    sequences = find_sequences(acts)
    size = len(columns) * sum(sorted(map(len, sequences), reverse=True)[:top])
    limits.check_size("The painted tokens", size, _MOST_ON_A_PAGE, "Lower top=, or choose fewer.")

    texts: dict[int, Text] = {}
    paintings = []
    for name, column in columns:
        chosen = _strongest(column, sequences, top)
        texts |= {i: read_text(acts, sequences[i], token) for i in chosen if i not in texts}
        shown = [texts[index] for index in chosen]
        padded = np.append(column, np.nan)  # where NOT_COLLECTED points
        painted = [padded[text.lines] for text in shown]
        largest = float(np.nanmax(np.abs(column), initial=0))
        paintings.append(Painting(name, largest, shown, painted))
    is_prose = any(piece.startswith(" ") for text in texts.values() for piece in text.tokens)
    return TokenView(paintings, words.site(acts.site), acts.intervention, len(sequences), is_prose)


def _strongest(column: np.ndarray, sequences: list[np.ndarray], top: int | None) -> list[int]:
    if top is None or len(sequences) <= top:
        return list(range(len(sequences)))
    starts = np.cumsum([0, *map(len, sequences[:-1])])
    sizes = np.nan_to_num(np.abs(column), nan=-1)[np.concatenate(sequences)]
    return np.argsort(-np.maximum.reduceat(sizes, starts), kind="stable")[:top].tolist()


def _rounded(value: float) -> float | None:
    return None if np.isnan(value) else float(f"{value:.4g}")
