"""Attention in circuitsvis: every head of one condition, or two conditions and their difference."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from interp.analyses.attention.heads import AttentionMaps, attention_maps
from interp.errors import check_type
from interp.model.inputs import Lists
from interp.model.sites import SiteNames
from interp.model.transformer import Transformer
from interp.views.comparisons import aligned_maps, condition_names
from interp.views.pages.view import View


@dataclass(frozen=True, eq=False, repr=False)
class AttentionView(View):
    """circuitsvis's views of some heads. They need no network, saved or in a notebook.

    Attributes:
        maps: The attention that is shown.
        against: Another condition's, with the same heads and order of tokens, or None.
    """

    title = "Attention heads"
    template = "attention_view.html"

    maps: AttentionMaps
    against: AttentionMaps | None = None

    def __post_init__(self) -> None:
        if self.against is not None:
            object.__setattr__(self, "against", aligned_maps(self.against, self.maps))

    @property
    def table(self) -> pd.DataFrame:
        """`maps.table`, with each cell's `row` and `column` as drawn, and their tokens.

        A comparison adds `against`, and the `difference` from that.
        """
        _, row, column = np.indices(self.maps.patterns.shape).reshape(3, -1)
        tokens = np.array(self.maps.tokens)
        table = self.maps.table.assign(
            row=row, column=column, query_token=tokens[row], key_token=tokens[column]
        )
        if self.against is None:
            return table
        against = self.against.patterns.ravel()
        return table.assign(against=against, difference=table["attention"] - against)

    @property
    def props(self) -> dict[str, object]:
        """What circuitsvis's `AttentionHeads` takes."""
        return {
            "attention": _rounded(self.maps.patterns),
            # circuitsvis drops the spaces in a token.
            "tokens": [token.replace(" ", "·") for token in self.maps.tokens],
            "attentionHeadNames": self.maps.heads,
            # Reordering moves real attention above the diagonal, which circuitsvis hides.
            "maskUpperTri": self.maps.order == "input",
        }

    @property
    def comparison(self) -> dict[str, object] | None:
        """For the page: the conditions' names, the other condition, and the difference."""
        if self.against is None:
            return None
        difference = self.maps.patterns - self.against.patterns
        return {
            "names": condition_names(self.maps, self.against),
            "against": _rounded(self.against.patterns),
            "difference": _rounded(difference),
            "largest": _rounded(np.abs(difference).max(axis=(1, 2))),
        }

    def __repr__(self) -> str:
        about = f"{', '.join(self.maps.heads)}; {len(self.maps.tokens)} tokens"
        if self.against is not None:
            about += "; {} against {}".format(*condition_names(self.maps, self.against))
        return f"AttentionView({about})"


def view_attention(
    model: Transformer,
    batch: Lists,
    row: int = 0,
    *,
    order: str = "input",
    heads: SiteNames | None = None,
    mode: str = "teacher",
    against: AttentionMaps | AttentionView | None = None,
) -> AttentionView:
    """Heads' attention on one row, as maps and as tokens to hover over.

    Args:
        model: The model, under any intervention that is active.
        batch: A batch, or text such as "copy: red circle solid, ...".
        row: Which row of the batch.
        order: "output" puts the input items in the order of the answer.
        heads: By default all, or all that `against` has.
        mode: "teacher" is teacher forcing. "rollout" and "free" show the model on its own answer,
            where a wrong token says what was wanted.
        against: `attention_maps` or a view of the same tokens, in either order, from another
            condition or model. The two are shown side by side, with this one less `against`.

    Returns:
        A view that shows in a notebook, and has `save(path)` and `table`.

    Raises:
        InputError: For an unknown row or head, or if `against` is of other tokens or lacks a head.

    Examples:
        >>> import interp
        >>> model = interp.load("six-task")
        >>> batch = model.suite.sample(1, 5, task="copy")
        >>> intact = interp.attention_maps(model, batch, heads="L1H0")
        >>> with interp.ablate(model, "L0H0"):
        ...     interp.view_attention(model, batch, against=intact)
        AttentionView(L1H0; 14 tokens; zero ablation of L0H0 against no intervention)
    """
    other = against.maps if isinstance(against, AttentionView) else against
    if other is not None:
        check_type(other, AttentionMaps, "against= what interp.attention_maps returned")
        heads = other.heads if heads is None else heads
    return AttentionView(
        attention_maps(model, batch, row, order=order, heads=heads, mode=mode), other
    )


def _rounded(values: np.ndarray) -> list:
    return values.astype(float).round(4).tolist()
