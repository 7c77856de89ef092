"""Lists as rows of drawn items. A suite of the user's own gets words."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D
from torch import Tensor

from interp.analyses.explain.mistakes import due_places
from interp.tasks import PAD, Batch, Suite, paper
from interp.views.pages.view import View, render

Cell = dict[str, Any]
_NO_COLOR = "#595959"


@dataclass(frozen=True)
class Line:
    """Tokens under a title. Those at the places in `wrong` are marked."""

    title: str
    tokens: Sequence[int]
    note: str = ""
    wrong: Sequence[int] = ()
    controls: Sequence[str] = ()  # HTML that lies unseen over each token, and takes its clicks


@dataclass(frozen=True, eq=False)
class ListsView(View):
    """Groups of lines, each under a heading that may be empty."""

    title = "Lists"
    template = "lists_view.html"
    uses_circuitsvis = False

    suite: Suite
    groups: Sequence[tuple[str, Sequence[Line]]]

    @property
    def table(self) -> pd.DataFrame:
        """A line for each token."""
        return pd.DataFrame(
            {"group": heading, "line": line.title, "token": cell["name"], "wrong": cell["wrong"]}
            for heading, lines in self.groups
            for line in lines
            for cell in self.cells(line)
        )

    def html(self) -> str:
        """For a page that is not ours."""
        return render(self.template, view=self)

    def cells(self, line: Line) -> list[Cell]:
        drawn = cells(self.suite, line.tokens)
        return [cell | {"wrong": place in line.wrong} for place, cell in enumerate(drawn)]


def cells(suite: Suite, tokens: Sequence[int]) -> list[Cell]:
    """What items.html needs to show each token: its `name`, and its `look` if it can be drawn."""
    vocab, ids = suite.vocab, torch.tensor(tokens, dtype=torch.long)
    names, shown = vocab.token_names(ids) if len(ids) else [], []
    for name, (*indices, label, kind) in zip(names, vocab.decode(ids).tolist(), strict=True):
        look = None
        if kind == vocab.item_kind and _can_be_drawn(suite):
            pairs = zip(suite.features, indices, strict=True)
            look = _look(**{feature.name: feature.values[index] for feature, index in pairs})
            look["label"] = "" if suite.labels == "none" else str(label)
        shown.append({"name": name, "look": look, "wrong": False})
    return shown


def words_in_order(suite: Suite) -> str:
    """HTML with each feature's values as they sort, and their drawings."""
    is_drawn = _can_be_drawn(suite)
    features = {
        feature.name: [
            (value, _look(**{feature.name: value}) if is_drawn else None)
            for value in feature.values
        ]
        for feature in suite.features
    }
    return render("words_in_order.html", features=features)


def split_answers(row: Batch, generated: Int[Tensor, " pos"]) -> tuple[list[int], list[int]]:
    """A row's right answer, and the one in a row of `model.generate`, with their special tokens."""
    start = row.suite.vocab.prompt_size(int(row.lengths[0]))
    return row.tokens[0, start:].tolist(), generated[generated != PAD][start:].tolist()


def answer_lines(row: Batch, generated: Int[Tensor, " pos"], whole: bool = False) -> list[Line]:
    """One row's input, its right answer, and the model's, from a row of `model.generate`.

    Unless they are wanted `whole`, the answers lack the task token and EOS where those are right.
    """
    first_item = 0 if whole else row.suite.vocab.first_item
    answer, written = split_answers(row, generated)
    due = [answer[place] for place in due_places(answer, written)]
    pairs = zip(written, due, strict=True)
    shown = [(token, wanted) for token, wanted in pairs if token != wanted or token >= first_item]
    wrong = [place for place, (token, wanted) in enumerate(shown) if token != wanted]
    outputs = [token for token in answer if token >= first_item]
    return [
        Line("input", row.tokens[row.mask("input")].tolist()),
        Line("wanted", outputs, "" if row.answer_lengths[0] else "no item"),
        Line("model", [token for token, _ in shown], "wrong" if wrong else "right", wrong),
    ]


def _can_be_drawn(suite: Suite) -> bool:
    return suite.features in (paper.FEATURES, paper.WIDER_FEATURES, paper.NARROWER_FEATURES)


def _look(shape: str = "square", color: str = "", texture: str = "solid") -> dict[str, str]:
    ink = paper.INKS.get(color, _NO_COLOR)
    return {"outline": _svg_path(shape), "ink": ink, "texture": texture, "label": ""}


def outline(shape: str) -> Path:
    """Of width 1, around the origin."""
    marker = MarkerStyle(paper.MARKERS[shape])
    path = marker.get_path().transformed(marker.get_transform())
    return path.transformed(Affine2D().scale(1 / path.get_extents().width))


@cache
def _svg_path(shape: str) -> str:
    size = 21 if shape == "star" else 19  # in a box of 24
    (corners,) = outline(shape).transformed(Affine2D().scale(size, -size)).to_polygons()
    return "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in np.asarray(corners)) + "z"
