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

from interp.tasks import PAD, Batch, Suite, paper
from interp.views.pages.view import View, render


@dataclass(frozen=True)
class Line:
    """Tokens under a title. Each may be marked as `wrong`, or carry one of the `weights`."""

    title: str
    tokens: Sequence[int]
    note: str = ""
    wrong: Sequence[int] = ()
    weights: Sequence[float] = ()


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

    def cells(self, line: Line) -> list[dict[str, Any]]:
        tokens = torch.tensor(line.tokens, dtype=torch.long)
        names = self.suite.vocab.token_names(tokens) if len(tokens) else []
        return [
            {"name": name, "wrong": place in line.wrong, "look": self._look(values)}
            for place, (name, values) in enumerate(
                zip(names, self.suite.vocab.decode(tokens).tolist(), strict=True)
            )
        ]

    def _look(self, values: list[int]) -> dict[str, Any] | None:
        """None for what cannot be drawn. A texture that has no pattern is written out."""
        *indices, label, kind = values
        is_papers = self.suite.features in (paper.FEATURES, paper.WIDER_FEATURES)
        if kind != self.suite.vocab.item_kind or not is_papers:
            return None
        pairs = zip(self.suite.features, indices, strict=True)
        shape, color, texture = (feature.values[index] for feature, index in pairs)
        look = {"outline": _svg_path(shape), "ink": paper.INKS[color], "texture": texture}
        return look | {"label": "" if self.suite.labels == "none" else label}


def answer_lines(row: Batch, said: Int[Tensor, " pos"]) -> list[Line]:
    """One row's input, its right answer, and the answer in `said`, a row of `model.generate`.

    The task token and EOS are left out where the model got them right.
    """
    vocab, start = row.suite.vocab, row.suite.vocab.prompt_size(int(row.lengths[0]))
    wanted, given = row.tokens[0, start:].tolist(), said[said != PAD][start:].tolist()
    is_wrong = [at >= len(wanted) or wanted[at] != token for at, token in enumerate(given)]
    shown = [at for at, token in enumerate(given) if is_wrong[at] or token >= vocab.first_item]
    wrong = [place for place, at in enumerate(shown) if is_wrong[at]]
    outputs = row.tokens[row.mask("output")].tolist()
    return [
        Line("input", row.tokens[row.mask("input")].tolist()),
        Line("wanted", outputs, "" if outputs else "no item"),
        Line("model", [given[at] for at in shown], "wrong" if wrong else "right", wrong),
    ]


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
