"""How a claim of the paper's is written, and how it is judged over seeds and recipes.

A claim is a function from one seed's runs to named numbers, under its rule. Its docstring says how
those numbers are measured. The claims themselves stand beside their figures.
"""

import inspect
import math
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from experiments.findings import SEED_DOTS, Drawn, Number, draw_numbers
from experiments.paper.study import PAPERS_RECIPES, MissingRun, SeedRuns, Study
from experiments.presenting import MISSING, Formatter
from interp.report.claims import Claim
from interp.report.replication import Replication, Size, Subject, outcome

Numbers = Mapping[str, float]
Statistic = Callable[[SeedRuns], Numbers]


class Shown(NamedTuple):
    """How a number reads in the report, and what the paper has in its place."""

    words: str
    form: Formatter
    in_the_paper: str = MISSING


class Effect(NamedTuple):
    """A formula of a claim's numbers that is positive if it is true, and the paper's size."""

    words: str
    formula: str
    form: Formatter
    published: float = math.nan


@dataclass(frozen=True, kw_only=True)
class PaperClaim(Claim):
    """`finding` is a sentence with a place for some of the numbers that are `shown`.

    `subject` is what the paper makes the claim of, and `effects` are weighed for their size.
    `remark` is what a reader needs in order to compare the paper's values with ours.
    """

    measure: Statistic
    subject: Subject
    finding: str
    shown: Mapping[str, Shown]
    effects: Sequence[Effect]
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

    @property
    def headline(self) -> pd.Series:
        """The numbers that stand for this recipe."""
        numbers = self.best if self.claim.subject == "the best model" else self.seeds.mean()
        return numbers.reindex(list(self.claim.shown))

    def by_seed(self, effect: Effect) -> pd.Series:
        return self.seeds.eval(effect.formula).dropna()

    def size(self, effect: Effect, others: Mapping[str, "Evidence"]) -> Size:
        """Its uncertainty is two standard errors over seeds.

        One seed shows no spread, so it borrows that of whichever of `others` has the most seeds.
        """
        values = self.by_seed(effect)
        ours = values.mean()
        if self.claim.subject == "the best model":
            ours = self.best.reindex(self.seeds.columns).to_frame().T.eval(effect.formula).item()
        if len(values) > 1:
            return Size(effect.words, ours, 2 * values.sem(), effect.published)
        lender = max(others, key=lambda recipe: len(others[recipe].by_seed(effect)))
        spread = others[lender].by_seed(effect).std()
        return Size(effect.words, ours, 2 * spread, effect.published, lender)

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

    def figure(self, recipe: str) -> dict[str, Drawn]:
        """The numbers that `finding` quotes from, by their caption."""
        if self.headline.isna().all():
            return {}
        numbers = [
            Number(shown.words, self.headline[name], shown.form, self.seeds.get(name))
            for name, shown in self.claim.shown.items()
        ]
        bars = "our best model" if self.claim.subject == "the best model" else "the mean over seeds"
        caption = f"A bar is {bars} under the {recipe} recipe. {SEED_DOTS}"
        return {f"Claim {self.claim.label} in numbers\n{caption}": draw_numbers(numbers)}

    def cell(self, name: str) -> str:
        form = self.claim.shown[name].form
        text = form(self.headline[name])
        if self.claim.subject == "the best model" and self.seeds[name].count() > 1:
            return f"{text} (mean {form(self.seeds[name].mean())})"
        return text


def gather(
    claim: PaperClaim,
    study: Study,
    numbers: Callable[[PaperClaim, SeedRuns], pd.Series] = PaperClaim.numbers,
) -> Evidence:
    by_seed = {seed: numbers(claim, runs) for seed, runs in study.seeds.items()}
    seeds = pd.DataFrame(by_seed).T.dropna(how="all").rename_axis("seed")
    needs_best = claim.subject == "the best model" and not seeds.empty
    return Evidence(claim, seeds, numbers(claim, study.best) if needs_best else seeds.mean())


def judge(claim: PaperClaim, evidence: Mapping[str, Evidence]) -> Replication:
    """`evidence` is by recipe. Only the paper's own recipes decide the verdict."""
    evidence = {
        recipe: measured for recipe, measured in evidence.items() if not measured.seeds.empty
    }
    sizes = {
        recipe: [measured.size(effect, evidence) for effect in claim.effects]
        for recipe, measured in evidence.items()
    }
    outcomes = {
        recipe: outcome(claim, claim.subject, measured.seeds, measured.best, sizes[recipe])
        for recipe, measured in evidence.items()
    }
    lines = {recipe: measured.seeds for recipe, measured in evidence.items()}
    table = pd.concat(lines, names=["recipe"]).reset_index() if lines else None
    return Replication(
        claim,
        claim.judge(table).table,
        subject=claim.subject,
        deciding={recipe: outcomes[recipe] for recipe in outcomes if recipe in PAPERS_RECIPES},
        others={recipe: outcomes[recipe] for recipe in outcomes if recipe not in PAPERS_RECIPES},
        comparison=_comparison(claim, evidence, sizes),
        note=claim.remark,
    )


def _comparison(
    claim: PaperClaim, evidence: Mapping[str, Evidence], sizes: Mapping[str, Sequence[Size]]
) -> pd.DataFrame:
    heading = "Best model" if claim.subject == "the best model" else "Mean over seeds"
    shown, effects = claim.shown.values(), claim.effects
    columns = {
        heading: [x.words for x in shown] + [f"Effect: {x.words}" for x in effects],
        "Li and McClelland": [x.in_the_paper for x in shown]
        + [x.form(x.published) for x in effects],
    }
    for recipe, measured in evidence.items():
        cells = [measured.cell(name) for name in claim.shown]
        cells += map(_with_uncertainty, sizes[recipe], [effect.form for effect in effects])
        columns[f"Ours, {recipe} recipe"] = cells
    return pd.DataFrame(columns)


def _with_uncertainty(size: Size, form: Formatter) -> str:
    if math.isnan(size.ours) or math.isnan(size.uncertainty):
        return form(size.ours)
    borrowed = f", borrowed from {size.borrowed_from}" if size.borrowed_from else ""
    return f"{form(size.ours)} (± {form(size.uncertainty).lstrip('+')}{borrowed})"
