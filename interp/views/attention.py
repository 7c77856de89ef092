"""Attention, as a figure and as circuitsvis's interactive view."""

from __future__ import annotations

import html
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from interp.analyses import AttentionMaps, attention_maps
from interp.errors import InputError
from interp.files import PathLike, write_atomically
from interp.model import Transformer
from interp.model.sites import SiteNames
from interp.tasks import Batch
from interp.tasks.text import parse_prompt
from interp.views import style
from interp.views.html import render
from interp.views.style import Figure, plain


def plot_attention(*maps: AttentionMaps) -> Figure:
    """Attention from the predicting positions, with a line where each group starts.

    Several maps, of the same heads, get a row each.
    """
    if not maps or any(each.heads != maps[0].heads for each in maps):
        raise InputError("Pass one or more results of attention_maps, with the same heads.")
    cells = [(each, index) for each in maps for index in range(len(each.heads))]
    titles = [f"{each.heads[index]}, {each.meta['task'][0]}" for each, index in cells]
    layout = ((4.2, 2.5), 3) if len(maps) == 1 else ((2.3, 1.6), len(maps[0].heads))
    figure, axes = style.panels(titles, *layout)
    images = [_draw_map(axis, *cell) for axis, cell in zip(axes, cells, strict=True)]
    figure.colorbar(images[0], ax=axes, label="attention", shrink=0.8 / len(maps) ** 0.5)
    figure.supxlabel(
        f"key: the input in {maps[0].order} order, then the answer (t: task, e: EOS)", fontsize=9
    )
    figure.supylabel("answer step", fontsize=9)
    return figure


def _draw_map(axis: Axes, maps: AttentionMaps, head: int) -> AxesImage:
    (queries,) = np.nonzero(maps.meta["step"].notna().to_numpy())
    letters = {"task": "t", "eos": "e"}
    special = {i: letters[role] for i, role in enumerate(maps.meta["role"]) if role in letters}
    starts = {i: name for i, name in maps.group_starts.items() if i < queries[0]}
    first_input = int(np.argmax(maps.meta["role"] == "input"))

    image = axis.imshow(maps.patterns[head, queries], cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for index in list(starts)[1:]:
        axis.axvline(index - 0.5, color=style.GREY, lw=0.4)
        axis.axhline(index - first_input - 0.5, color=style.GREY, lw=0.4)
    # Neighbours share a tick, so that their letters do not overlap.
    ticks = {
        i: name + special.get(i + 1, "") for i, name in special.items() if i - 1 not in special
    }
    axis.set_xticks(list(ticks), map(" ".join, ticks.values()))
    if starts:
        names = [plain(name) if head == 0 else "" for name in starts.values()]
        axis.set_yticks([index - first_input for index in starts], names)
    axis.spines[:].set_visible(True)
    return image


@dataclass(frozen=True, eq=False, repr=False)
class AttentionView:
    """circuitsvis's view of some heads. It needs no network, saved or in a notebook."""

    maps: AttentionMaps

    def save(self, path: PathLike) -> Path:
        return write_atomically(path, self.page())

    def page(self) -> str:
        return render("heads.html", view=self, bundle=circuitsvis_bundle())

    @property
    def props(self) -> dict[str, object]:
        return {
            "attention": self.maps.patterns.astype(float).round(4).tolist(),
            # circuitsvis drops the spaces in a token.
            "tokens": [token.replace(" ", "·") for token in self.maps.tokens],
            "attentionHeadNames": self.maps.heads,
            # Reordering moves real attention above the diagonal, which circuitsvis hides.
            "maskUpperTri": self.maps.order == "input",
        }

    def __repr__(self) -> str:
        return f"AttentionView({', '.join(self.maps.heads)}; {len(self.maps.tokens)} tokens)"

    def _repr_html_(self) -> str:
        # A frame of its own keeps the script away from the notebook's page.
        size = "width: 100%; height: 1100px; border: 0"
        return f'<iframe srcdoc="{html.escape(self.page())}" style="{size}"></iframe>'


def view_attention(
    model: Transformer,
    batch: Batch | str,
    row: int = 0,
    *,
    order: str = "input",
    heads: SiteNames | None = None,
) -> AttentionView:
    """All heads of all layers on one row, or on text such as "copy: red circle solid, ...".

    The true answer follows the prompt. `order="output"` puts the input items in answer order.
    """
    batch = parse_prompt(model.suite, batch) if isinstance(batch, str) else batch
    return AttentionView(attention_maps(model, batch, row, order=order, heads=heads))


@cache
def circuitsvis_bundle() -> str:
    """The script that circuitsvis's `local_src` inlines, safe inside a script element."""
    bundle = resources.files("circuitsvis").joinpath("dist/cdn/iife.js")
    if not bundle.is_file():
        raise InputError("This circuitsvis has no bundled script. Reinstall it.")
    return bundle.read_text(encoding="utf-8").replace("</script", r"<\/script")
