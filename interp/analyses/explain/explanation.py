"""What `explain` returns: its tables, and how they read in a terminal and in a notebook."""

import html
import io
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import pandas as pd
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from interp.analyses.explain.mistakes import in_words
from interp.analyses.explain.repairs import Repair
from interp.errors import InputError, check_choice
from interp.model.transformer import Transformer

_COLUMNS = 80
_KEYS_SHOWN = 3
_LEAST_ATTENTION_SHOWN = 0.05
_FIELDS_SHOWN = 4
_WHAT_IT_DOES = {
    "restore": "it writes what it would in the healthy model",
    "silence": "it attends to nothing",
    "rest": "it attends only to task tokens and EOS",
    "remind": "it attends only to the task tokens",
    "sharpen": "it attends only to the token that it scored highest",
    "redirect": "its attention on items all goes to the wanted one",
}


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One step of one row. Print it, or read its tables.

    Attributes:
        row: The row's number in its batch.
        step: The place in the answer: -1 for the task token, the items from 0, and EOS last.
        task: The row's task.
        intervention: What was being done to the model, as in a table of scores.
        confidence: The probability that a repair had to give the wanted token.
        steps: A line per `step` of the row, which is also its index: the `wanted` and `predicted`
            token, whether that is `right`, and the wanted token's `probability`.
        summary: One sentence on what the model wrote at this step, and what was wrong with it.
        healthy_is_wrong: Whether the `healthy` model, or this one without its interventions, gets
            this step wrong too.
        fields: As `steps`, for this step, with a line per `field`: an item's features and label,
            and the token's "kind", which is a task, EOS or an item.
            `rival` is the best other value, and `margin` the logit difference: wanted less rival.
        attention: A line per `head` and key: its `pos`, `role` and `token`, whether it `is_wanted`
            (the wanted item, in the input), and the head's `attention` to it.
        added: A line per `component` and `field`, with its direct logit attribution: `margin`.
            "other" is the rest: embeddings, biases, and edits of the residual stream. Empty if the
            model's code was changed so that its parts may not add up.
        repairs: A line per `head` and `repair`, best first: whether it `uses_answer`, what was then
            `predicted`, whether that is `right`, the wanted token's `probability`, and whether it
            `mends`. Empty if the step is right.
    """

    row: int
    step: int
    task: str
    intervention: str
    confidence: float
    steps: pd.DataFrame
    summary: str
    healthy_is_wrong: bool
    fields: pd.DataFrame
    attention: pd.DataFrame
    added: pd.DataFrame
    repairs: pd.DataFrame
    _tried: Mapping[tuple[str, str], Repair]

    @property
    def wanted(self) -> str:
        """The token that the answer has at this step."""
        return self.steps["wanted"][self.step]

    @property
    def predicted(self) -> str:
        """The token that the model writes there."""
        return self.steps["predicted"][self.step]

    @property
    def right(self) -> bool:
        """Whether the prediction is the wanted token."""
        return bool(self.steps["right"][self.step])

    @property
    def stops(self) -> bool:
        """Whether the model predicts EOS after the row's last item."""
        return bool(self.steps["right"].iloc[-1])

    @property
    def head(self) -> str | None:
        """The head of the best repair that mends the step, or None if none does."""
        return next(iter(self._mending["head"]), None)

    @property
    def repair(self) -> str | None:
        """That repair's name, or None."""
        return next(iter(self._mending["repair"]), None)

    @property
    def uses_answer(self) -> bool | None:
        """Whether that repair was told the true answer, or None."""
        return next(iter(self._mending["uses_answer"]), None)

    @property
    def verdict(self) -> str:
        """What the repairs showed, in words."""
        if self.right:
            return "This step is right, so no repair was tried."
        if self.head is None:
            return self._why_none_mends()
        verdict = (
            f"Repairing {self.head} mends it ({self.repair}: {_WHAT_IT_DOES[str(self.repair)]})."
        )
        if self.uses_answer:
            verdict += (
                " That uses the true answer, and no repair without it is enough. It shows that the"
                " head can carry the item, and not that the fault began there."
            )
        else:
            verdict += " That does not use the true answer."
        of_the_same_kind = self._mending[self._mending["uses_answer"] == self.uses_answer]
        if others := [head for head in of_the_same_kind["head"].unique() if head != self.head]:
            verdict += f" A repair of {in_words(others, 'or')} mends it too."
        return verdict

    def repaired(
        self, model: Transformer, head: str | None = None, repair: str | None = None
    ) -> AbstractContextManager[None]:
        """Put a repair on, to check it or to see what follows from it.

        It holds in any batch and mode, wherever the model has read the same tokens as in this step.

        Args:
            model: The model that was explained, under the same interventions.
            head: By default, that of the best repair that mends the step.
            repair: By default, that head's best.

        Returns:
            A context manager, within which the repair is on.

        Raises:
            InputError: For a head or repair that was not tried, or with no head if none mends.
        """
        if self.right or (head or self.head) is None:
            remedy = "Explain a wrong step." if self.right else "Name a head and a repair."
            raise InputError(f"No repair mends this step. {remedy}")
        head = str(head or self.head)
        check_choice("head", head, self.repairs["head"].unique())
        tried = self.repairs["repair"][self.repairs["head"] == head].tolist()
        check_choice("repair", repair or tried[0], tried)
        return self._tried[head, repair or tried[0]].on(model)

    def __repr__(self) -> str:
        output = io.StringIO()
        console = Console(file=output, width=_COLUMNS, color_system=None, force_jupyter=False)
        for words, cells in self._sections():
            console.print(Text(words))
            if cells is not None:
                console.print(_as_rich(cells))
            console.print()
        return "\n".join(line.rstrip() for line in output.getvalue().rstrip().splitlines())

    def _repr_html_(self) -> str:
        parts = []
        for words, cells in self._sections():
            parts.append(f"<p>{html.escape(words)}</p>")
            if cells is not None:
                parts.append(cells.to_html(index=False, border=0, escape=True))
        # Without these classes, a notebook reads what is between dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    @property
    def _mending(self) -> pd.DataFrame:
        return self.repairs[self.repairs["mends"]]

    def _why_none_mends(self) -> str:
        aided = ", even with the true answer" if self.repairs["uses_answer"].any() else ""
        verdict = f"No single head's repair mends it{aided}."
        flipping = self.repairs[self.repairs["right"]]
        if flipping.empty:
            return (
                f"{verdict} The fault may lie in several heads, in what one writes, or elsewhere."
            )
        best = flipping.iloc[0]
        return (
            f"{verdict} The nearest is {best['repair']} of {best['head']}: the prediction is then "
            f"right, but its probability is {best['probability']:.3f}, short of {self.confidence}."
        )

    def _sections(self) -> Iterator[tuple[str, pd.DataFrame | None]]:
        """A sentence, and the table of text that follows it."""
        also = " The unchanged model gets this step wrong too." if self.healthy_is_wrong else ""
        yield f"{self._title()} {self.summary}{also}", self._shown_fields()
        yield "Where each head looked most (* the wanted item):", self._shown_attention()
        if self.added.empty:
            yield "What each head added is left out, because this model's code was changed.", None
        else:
            yield "What each part added to the wanted logit, less the rival's:", self._shown_added()
        if not self.right:
            words = "The wanted token's probability after each repair (* mends), from"
            yield f"{words} {self.steps['probability'][self.step]:.2f}:", self._shown_repairs()
        yield self.verdict, None

    def _title(self) -> str:
        wrong = self.steps["step"][~self.steps["right"]].tolist()
        title = f"Row {self.row} ({self.task}), step {self.step}"
        title += f", after {self.attention['token'].iloc[-1]}."
        if wrong:
            title += f" Wrong steps: {len(wrong)} of {len(self.steps)}, first at step {wrong[0]}."
        else:
            title += " No step of this row is wrong."
        return title if self.intervention == "none" else f"{title} Under: {self.intervention}."

    def _shown_fields(self) -> pd.DataFrame:
        shown = self.fields[["field", "wanted", "predicted"]].copy()
        shown["P(wanted)"] = self.fields["probability"].map("{:.2f}".format)
        shown[""] = self.fields["right"].map({True: "", False: "wrong"})
        return shown

    def _shown_attention(self) -> pd.DataFrame:
        lines = []
        for head, keys in self.attention.groupby("head", sort=False):
            top = keys.nlargest(_KEYS_SHOWN, "attention")
            top = top[top["attention"] >= min(_LEAST_ATTENTION_SHOWN, top["attention"].max())]
            if not top["attention"].any():
                lines.append((head, "0.00", "", "", "nothing"))
                continue
            for place, key in enumerate(top.itertuples()):
                name = "" if place else head
                token = f"{key.token} *" if key.is_wanted else key.token
                lines.append((name, f"{key.attention:.2f}", str(key.pos), key.role, token))
        return pd.DataFrame(lines, columns=["head", "attention", "pos", "role", "token"])

    def _shown_added(self) -> pd.DataFrame:
        """For the fields that are most wrong, or the one that is least safely right."""
        count = min(_FIELDS_SHOWN, max(1, int((~self.fields["right"]).sum())))
        shown = {"part": [*self.added["component"].unique(), "total"]}
        for line in self.fields.nsmallest(count, "margin").itertuples():
            margins = [*self.added["margin"][self.added["field"] == line.field], line.margin]
            heading = f"{line.field}: {line.wanted} vs {line.rival}"
            shown[heading] = [f"{margin:+z.2f}" for margin in margins]
        return pd.DataFrame(shown)

    def _shown_repairs(self) -> pd.DataFrame:
        marks = self.repairs["mends"].map({True: " *", False: ""})
        cells = self.repairs.assign(cell=self.repairs["probability"].map("{:.2f}".format) + marks)
        grid = cells.pivot(index="head", columns="repair", values="cell")
        grid = grid.loc[self.attention["head"].unique()].filter(list(_WHAT_IT_DOES))
        grid = grid.rename(columns={"redirect": "redirect (uses the answer)"})
        return grid.rename_axis(index="head", columns=None).reset_index()


def _as_rich(cells: pd.DataFrame) -> Table:
    """Every cell is `Text`, so that brackets in a user's names are not read as markup."""
    table = Table(*(Column(Text(name), overflow="fold") for name in cells.columns), box=None)
    for line in cells.itertuples(index=False):
        table.add_row(*map(Text, line))
    return table
