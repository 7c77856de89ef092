"""What the live page shows, worked out by the library. Each method gives HTML or text."""

import html
import re
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

import interp
from interp.analyses.explain.explanation import Explanation
from interp.views.pages.lists import Line, ListsView, answer_lines

EXAMPLE = (
    "sort_shape: star orange solid, square red dotted, cross green solid, square blue empty, "
    "square red solid, star purple empty, square purple solid"
)
SAMPLE_LISTS, SAMPLE_LENGTH = 30, 10


def first_list(suite: interp.Suite, text: str) -> tuple[interp.Batch, str]:
    """The list that was last shown, if this suite can hold it, and a note if anything changed."""
    task = suite.task_names[0]
    with suppress(interp.InputError):
        return suite.parse(text), ""
    with suppress(interp.InputError):
        rows = suite.parse(text.partition(": ")[2], task=task)
        return rows, f"This model lacks that task, so here is {task}."
    note = "" if text == EXAMPLE else "This model cannot read that list, so here is another."
    return suite.sample(1, min(7, suite.max_length), task=task), note


def typed_list(suite: interp.Suite, text: str, task: str) -> interp.Batch:
    """Under `task`, unless the text names its own."""
    rows = suite.parse(text)
    return rows if len(rows) == 1 else suite.parse(text, task=task)


def task_of(batch: interp.Batch) -> str:
    return batch.rows["task"][0]


def items_of(suite: interp.Suite, batch: interp.Batch) -> str:
    """Without labels where those are the default ones, so that an item is easy to add."""
    items = batch.texts[0].removeprefix(f"{task_of(batch)}: ")
    plain = re.sub(r" #\d+(?=, |$)", "", items)
    return plain if suite.parse(plain, task=task_of(batch)).texts == batch.texts else items


@dataclass(frozen=True)
class LoadedModel:
    """A model of one tab's own, and a fixed sample to score it on."""

    name: str
    model: interp.Transformer

    @property
    def sample_length(self) -> int:
        return min(SAMPLE_LENGTH, self.model.suite.max_length)

    @cached_property
    def sample(self) -> interp.Batch:
        return self.model.suite.sample(SAMPLE_LISTS, self.sample_length)

    @cached_property
    def intact(self) -> pd.DataFrame:
        return interp.evaluate(self.model, self.sample, "free")


@dataclass(frozen=True)
class AblatedModel:
    """The model with the parts in `off` ablated."""

    loaded: LoadedModel
    off: list[str]
    method: str

    @cached_property
    def ablation(self) -> AbstractContextManager[None]:
        """One for all that is shown, so that a mean is measured once."""
        reference = self.loaded.sample if self.method == "mean" else None
        if not self.off:
            return nullcontext()
        return interp.ablate(self.loaded.model, self.off, self.method, reference=reference)

    def answer(self, batch: interp.Batch) -> str:
        with self.ablation:
            (generated,) = self.loaded.model.generate(batch)
        return ListsView(self.loaded.model.suite, [("", answer_lines(batch, generated))]).html()

    def accuracy(self) -> str:
        """Whole answers that are right, by task."""
        scores = {"intact": self.loaded.intact}
        with self.ablation:
            scores["now"] = interp.evaluate(self.loaded.model, self.loaded.sample, "free")
        shares = {
            name: table.groupby("task", sort=False)["exact"].mean()
            for name, table in scores.items()
        }
        return (
            pd.DataFrame(shares)
            .T.rename_axis(columns=None)
            .to_html(float_format="{:.0%}".format, border=0, table_id="accuracy")
        )

    def attention(self, batch: interp.Batch) -> str:
        with self.ablation:
            return interp.view_attention(self.loaded.model, batch, mode="free").page()

    def explanation(self, batch: interp.Batch, step: int | None = None) -> Explanation:
        """By default of the first wrong step, or else of the least sure one."""
        with self.ablation:
            return interp.explain(self.loaded.model, batch, step=step)

    def step(self, batch: interp.Batch, step: int) -> tuple[str, Explanation]:
        """Each head's attention on the input items, and the explanation."""
        explanation = self.explanation(batch, step)
        inputs, outputs = (batch.tokens[batch.mask(role)].tolist() for role in ("input", "output"))
        lines = [Line("so far", outputs[:step])] if step else []
        wanted = [*outputs, batch.suite.vocab.eos][step]
        lines.append(Line("wanted", [wanted], _deciding(batch, step)))
        for head, keys in explanation.attention.groupby("head", sort=False):
            weights = keys.query("role == 'input'")["attention"]
            note = "switched off" if head in self.off else f"{1 - weights.sum():z.0%} elsewhere"
            lines.append(Line(str(head), inputs, note, weights=weights.tolist()))
        return ListsView(self.loaded.model.suite, [("", lines)]).html(), explanation

    def smallest_failure(self) -> tuple[interp.Batch | None, str]:
        with self.ablation:
            found = interp.find_failures(self.loaded.model, climbs=60, progress=False)
        outcome = f"{found.broken} of {found.climbs} searches ended in a wrong answer"
        if not found:
            return None, f"{outcome}. That is no proof that the model is always right."
        return found[0], f"{outcome}. This is the smallest list that they found."

    def code(self, batch: interp.Batch, step: int) -> str:
        sample = f"sample = model.suite.sample({SAMPLE_LISTS}, {self.loaded.sample_length})"
        setup = ["import interp", "", f"model = interp.load({self.loaded.name!r})"]
        setup += [f"text = {batch.texts[0]!r}", sample]
        body = [
            "print(model.generate(text))",
            "print(interp.evaluate(model, sample, 'free').groupby('task')['exact'].mean())",
            f"print(interp.explain(model, text, step={step}))",
            "interp.view_attention(model, text, mode='free').save('heads.html')",
        ]
        if self.off:
            mean = ", 'mean', reference=sample" if self.method == "mean" else ""
            setup.append(f"with interp.ablate(model, {self.off!r}{mean}):")
            body = [f"    {line}" for line in body]
        return "\n".join(setup + body)


def as_text(text: str, kind: str) -> str:
    return f'<p class="{kind}" role="status">{html.escape(text)}</p>'


def _deciding(batch: interp.Batch, step: int) -> str:
    if step == batch.answer_lengths[0]:
        return "the answer ends"
    with suppress(interp.InputError):  # a task that is a function has no keys
        key = batch.deciding_keys()["decided_by"][step]
        return "the first item" if step == 0 else f"{key} decides"
    return ""
