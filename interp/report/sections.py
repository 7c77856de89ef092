"""A report as data: what report.json holds, and all that its pages are drawn from."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

FIRST_PAGE = "index.html"
RUNS, SHIPPED, SWEEP = "trained runs", "the shipped runs", "a sweep"
# These are read and deleted, so none may lead out of the report's folder.
File = Annotated[str, Field(pattern=re.compile(r"^[\w-]+(/[\w-]+\.(csv|png|pdf)|\.html)\Z"))]


class Part(BaseModel):
    """One result. `files` has its files' contents by suffix, and `links` where they are stored."""

    kind: Literal["finding", "source", "text", "table", "figure", "html", "verdict", "fold"]
    name: str
    content: Any = None
    caption: str = ""
    parts: list["Part"] = []
    links: dict[str, File] = {}
    files: dict[str, bytes] = Field(default={}, exclude=True)

    def with_inner_parts(self) -> list["Part"]:
        return [self, *(inner for part in self.parts for inner in part.with_inner_parts())]


class Provenance(BaseModel):
    """What a section was made from.

    `subject` identifies the model and the runs. Two are the same subject if one holds the other,
    so a sweep may grow, and a section that needs neither fits into any report.
    """

    subject: list[str]
    model: str | None = None
    weights_sha256: str | None = None
    runs: int | None = None
    recipes: list[str] = []
    unfinished_runs: list[str] = []
    seed: int | None
    full: bool = False
    versions: dict[str, str]

    def has_subject_of(self, other: "Provenance") -> bool:
        return set(self.subject) <= set(other.subject) or set(other.subject) <= set(self.subject)

    @property
    def subject_in_words(self) -> str:
        words = [f"{self.model} (weights {self.weights_sha256!s:.12})"] if self.model else []
        words += [kind for kind in (SHIPPED, SWEEP, RUNS) if kind in self.subject][:1]
        return " and ".join(words)


class Section(BaseModel):
    """An experiment's results. `page` is its page's title, which for the first page is ""."""

    name: str
    title: str
    page: str
    paragraphs: list[str] = []
    parts: list[Part]
    made_from: Provenance
    is_kept: bool = False  # from an earlier report

    @property
    def every_part(self) -> list[Part]:
        """Those that are folded away too."""
        return [inner for part in self.parts for inner in part.with_inner_parts()]

    @property
    def finding(self) -> str:
        return next((part.content for part in self.parts if part.kind == "finding"), "")

    @property
    def circuitsvis_views(self) -> list[Part]:
        views = [part for part in self.every_part if part.kind == "html"]
        return [view for view in views if view.content["circuitsvis"]]


class Report(BaseModel):
    """`left_out` has the experiments that a failure kept from running."""

    format: Literal[3]
    sections: list[Section]
    left_out: list[str] = []
    sha256: dict[File, str] = {}


def slug(name: str) -> str:
    """A name as it stands in a file's."""
    return re.sub(r"[^\w-]+", "-", name.casefold()).strip("-")[:80] or "result"
