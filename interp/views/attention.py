"""Attention, as a figure and as circuitsvis's interactive view."""

from __future__ import annotations

import html
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path

from interp.analyses import AttentionMaps, attention_maps
from interp.errors import InputError
from interp.files import PathLike, write_atomically
from interp.model import Transformer
from interp.model.sites import SiteNames
from interp.tasks import Batch
from interp.tasks.text import parse_prompt
from interp.views.html import render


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
