"""The list that the live page shows, and the text in its box, which may hold a typo."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

import interp

EXAMPLE = (
    "sort_shape: star orange solid, square red dotted, cross green solid, square blue empty, "
    "square red solid, star purple empty, square purple solid"
)


@dataclass(frozen=True)
class Entry:
    """While `text` cannot be read, `mistake` says why, and `row` is the last list that could."""

    row: interp.Batch
    text: str
    mistake: str = ""

    @classmethod
    def of(cls, row: interp.Batch) -> "Entry":
        """Without labels where those are the default ones, so that an item is easy to add."""
        task = row.rows["task"][0]
        items = row.texts[0].removeprefix(f"{task}: ")
        plain = re.sub(r" #\d+(?=, |$)", "", items)
        return cls(row, plain if row.suite.parse(plain, task=task).texts == row.texts else items)

    @property
    def task(self) -> str:
        return self.row.rows["task"][0]

    def with_text(self, text: str) -> "Entry":
        """Under the same task, unless the text names its own."""
        try:
            rows = self.row.suite.parse(text)
            return Entry.of(rows if len(rows) == 1 else self.row.suite.parse(text, task=self.task))
        except interp.InputError as error:
            return replace(self, text=text, mistake=str(error))

    def with_task(self, task: str) -> "Entry":
        return replace(self, row=self.row.suite.parse(Entry.of(self.row).text, task=task))


def first_entry(suite: interp.Suite, text: str) -> tuple[Entry, str]:
    """The list that was last shown, if this suite can hold it, and a note if anything changed."""
    task = suite.task_names[0]
    with suppress(interp.InputError):
        return Entry.of(suite.parse(text)), ""
    with suppress(interp.InputError):
        row = suite.parse(text.partition(": ")[2], task=task)
        note = "" if text == EXAMPLE else f"This model lacks that task, so here is {task}."
        return Entry.of(row), note
    note = "" if text == EXAMPLE else "This model cannot read that list, so here is another."
    return Entry.of(suite.sample(1, min(7, suite.max_length), task=task)), note
