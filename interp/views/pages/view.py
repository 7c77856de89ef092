"""What the interactive views share: a page with circuitsvis inside it, saved or in a notebook."""

import html
from abc import ABC, abstractmethod
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

import jinja2
import pandas as pd

from interp.errors import InputError
from interp.files import PathLike, write_file

# circuitsvis has no setting for its axes, on which Chart.js skips labels that stand close.
_EVERY_LABEL = "display:!0,autoSkip:!1,font:{size:10}"
_REPLACEMENTS = {
    "ticks:{display:!0,minRotation:45,": f"ticks:{{{_EVERY_LABEL},minRotation:90,",
    "ticks:{display:!0},": f"ticks:{{{_EVERY_LABEL}}},",
    "</script": r"<\/script",
}
# Markdown ends an element at a blank line, and rewrites tabs, mathematics, code and {++x++}.
_HIDDEN_FROM_MARKDOWN = {ord(character): f"&#{ord(character)};" for character in "\n\t\\$`{"}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("interp.views.pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class View(ABC):
    """A view that needs no network, saved or in a notebook."""

    title: ClassVar[str]
    template: ClassVar[str]
    uses_circuitsvis: ClassVar[bool] = True

    @property
    @abstractmethod
    def table(self) -> pd.DataFrame:
        """The numbers that the view shows."""

    def save(self, path: PathLike) -> Path:
        """Write the view as one HTML file.

        Args:
            path: The file, which is replaced if it exists.

        Returns:
            The path.

        Raises:
            InputError: If the file cannot be written.
        """
        return write_file(path, self.page())

    def page(self) -> str:
        """The HTML that `save` writes."""
        bundle = circuitsvis_bundle() if self.uses_circuitsvis else None
        return render("view.html", view=self, bundle=bundle)

    def _repr_html_(self) -> str:
        # A frame of its own keeps the script away from the notebook's page. It sets its own height.
        size = "width: 100%; height: 900px; border: 0"
        page = html.escape(self.page()).translate(_HIDDEN_FROM_MARKDOWN)
        return f'<iframe srcdoc="{page}" style="{size}"></iframe>'


@cache
def circuitsvis_bundle() -> str:
    """circuitsvis's script, with a label for every token, and safe inside a script element."""
    bundle = resources.files("circuitsvis").joinpath("dist/cdn/iife.js")
    if not bundle.is_file():
        raise InputError("This circuitsvis has no bundled script. Reinstall it.")
    script = bundle.read_text(encoding="utf-8")
    for old, new in _REPLACEMENTS.items():
        script = script.replace(old, new)
    return script


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)
