"""How a claim of the paper's is written, and how it is judged over seeds and recipes.

A claim is a function from one seed's runs to named numbers, under its rule. Its docstring says how
those numbers are measured. The claims themselves stand beside their figures.
"""

import dataclasses
import inspect
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from experiments.paper.study import PAPERS_RECIPES, MissingRun, SeedRuns, Study
from experiments.presenting import MISSING, Form
from interp.report.claims import Claim
from interp.report.replication import Outcome, Replication, Subject, outcome

Numbers = Mapping[str, float]
Statistic = Callable[[SeedRuns], Numbers]


class Shown(NamedTuple):
    """How a number reads in the report, and what the paper has in its place."""

    words: str
    form: Form
    in_the_paper: str = MISSING


class Correction(NamedTuple):
    """A rule that misread the paper, and was changed after its result was seen."""

    first_rule: list[str]
    reason: str


@dataclass(frozen=True, kw_only=True)
class PaperClaim(Claim):
    """`finding` is a sentence with a place for some of the numbers that are `shown`.

    `subject` is what the paper makes the claim of. `known_before` says that a prototype preceded
    the rule, and `remark` is what a reader needs in order to compare the paper's values with ours.
    """

    measure: Statistic
    subject: Subject
    finding: str
    shown: Mapping[str, Shown]
    correction: Correction | None = None
    known_before: bool = False
    remark: str = ""

    def numbers(self, runs: SeedRuns) -> pd.Series:
        """Empty if a run that they all need is missing."""
        try:
            return pd.Series(self.measure(runs), dtype=float)
        except MissingRun:
            return pd.Series(dtype=float)


def claim(
    label: str, statement: str, *, of: Subject, rule: list[str], **details: Any
) -> Callable[[Statistic], PaperClaim]:
    """`details` are `PaperClaim`'s other fields."""

    def decorate(measure: Statistic) -> PaperClaim:
        number, part = label.rstrip(string.ascii_lowercase), label.lstrip(string.digits)
        method = " ".join(str(inspect.getdoc(measure)).split())
        return PaperClaim(
            int(number), statement, rule, method, part=part, measure=measure, subject=of, **details
        )

    return decorate


@dataclass(frozen=True, eq=False)
class Evidence:
    """A claim's numbers under one recipe: a line for each seed, and those of the best model."""

    claim: PaperClaim
    seeds: pd.DataFrame
    best: pd.Series
    is_recorded: bool = False

    @property
    def headline(self) -> pd.Series:
        """The numbers that stand for this recipe."""
        numbers = self.best if self.claim.subject == "the best model" else self.seeds.mean()
        return numbers.reindex(list(self.claim.shown))

    @property
    def known_in_finding(self) -> int:
        places = [name for _, name, _, _ in string.Formatter().parse(self.claim.finding) if name]
        return int(self.headline[places].count())

    @property
    def finding(self) -> str:
        texts = {
            name: "(not run)" if pd.isna(value) else self.claim.shown[name].form(value)
            for name, value in self.headline.items()
        }
        return self.claim.finding.format_map(texts)

    def cell(self, name: str) -> str:
        form = self.claim.shown[name].form
        text = form(self.headline[name])
        if self.claim.subject == "the best model" and self.seeds[name].count() > 1:
            return f"{text} (mean {form(self.seeds[name].mean())})"
        return text


def gather(claim: PaperClaim, study: Study) -> Evidence:
    by_seed = {seed: claim.numbers(runs) for seed, runs in study.seeds.items()}
    seeds = pd.DataFrame(by_seed).T.dropna(how="all").rename_axis("seed")
    needs_best = claim.subject == "the best model" and not seeds.empty
    return Evidence(claim, seeds, claim.numbers(study.best) if needs_best else seeds.mean())


def judge(claim: PaperClaim, evidence: Mapping[str, Evidence]) -> Replication:
    """`evidence` is by recipe. Only the paper's own recipes decide the verdict."""
    evidence = {
        recipe: measured for recipe, measured in evidence.items() if not measured.seeds.empty
    }
    outcomes = {
        recipe: outcome(claim, claim.subject, measured.seeds, measured.best)
        for recipe, measured in evidence.items()
    }
    lines = {recipe: measured.seeds for recipe, measured in evidence.items()}
    table = pd.concat(lines, names=["recipe"]).reset_index() if lines else None
    first_rule = claim.correction.first_rule if claim.correction else claim.tests
    first = dataclasses.replace(claim, tests=first_rule)
    uncorrected = {
        recipe: outcome(first, claim.subject, measured.seeds, measured.best)
        for recipe, measured in evidence.items()
        if claim.correction and recipe in PAPERS_RECIPES
    }
    return Replication(
        claim,
        claim.judge(table).table,
        subject=claim.subject,
        deciding={recipe: outcomes[recipe] for recipe in outcomes if recipe in PAPERS_RECIPES},
        others={recipe: outcomes[recipe] for recipe in outcomes if recipe not in PAPERS_RECIPES},
        comparison=_comparison(claim, evidence),
        first=first.judge(table),
        notes=_notes(claim, uncorrected),
        uncorrected=uncorrected,
    )


def _comparison(claim: PaperClaim, evidence: Mapping[str, Evidence]) -> pd.DataFrame:
    heading = "Best model" if claim.subject == "the best model" else "Mean over seeds"
    columns: dict[str, Sequence[str]] = {
        heading: [shown.words for shown in claim.shown.values()],
        "Li and McClelland": [shown.in_the_paper for shown in claim.shown.values()],
    }
    for recipe, measured in evidence.items():
        heading = f"Ours, {recipe} recipe{' (recorded)' * measured.is_recorded}"
        columns[heading] = [measured.cell(name) for name in claim.shown]
    return pd.DataFrame(columns)


def _notes(claim: PaperClaim, uncorrected: Mapping[str, Outcome]) -> list[str]:
    notes = [claim.remark] if claim.remark else []
    if claim.known_before:
        notes.append("When this rule was written, we had seen its result in an early trial model.")
    if claim.correction:
        note = f"This rule was corrected after its result was seen. {claim.correction.reason}"
        for recipe, before in uncorrected.items():
            note += f" By the first rule, {recipe} recipe: {before.verdict}, {before.count}."
        notes.append(note)
    return notes
