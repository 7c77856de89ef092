"""A published claim, judged in the way that its source reports it, for each recipe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import pandas as pd

from interp.report.claims import Claim, Verdict

REPLICATED = "replicated"
PARTLY = "partly replicated"
NOT_REPRODUCED = "not reproduced here"
TOO_FEW = "too few runs"
DEPENDS = "depends on the recipe"
VERDICTS = (REPLICATED, PARTLY, NOT_REPRODUCED, DEPENDS, TOO_FEW)

# What the source makes its claim of.
Subject = Literal["the mean", "the best model", "every seed"]


class Size(NamedTuple):
    """An effect that is positive in the claim's direction. What is not known is NaN."""

    name: str
    ours: float
    uncertainty: float
    published: float = math.nan
    borrowed_from: str = ""  # the recipe whose spread over seeds gave the uncertainty

    @property
    def weakness(self) -> str:
        """Why it falls short, or ""."""
        if self.ours <= 0:
            return "absent or reversed"
        if self.ours < self.published / 2:
            return "under half of the paper's"
        if not self.ours <= self.uncertainty:
            return ""
        if self.borrowed_from:
            return f"within an uncertainty borrowed from the {self.borrowed_from} recipe"
        return "within our uncertainty"


@dataclass(frozen=True)
class Outcome:
    """A verdict under one recipe.

    `whole` says of each seed that has the runs for every test whether it passes, and `partial` of
    each other seed whether it passes those that it can take. `failed` has the subject's failed
    tests, and `weak` its effects that fall short.
    """

    verdict: str
    whole: tuple[bool, ...] = ()
    partial: tuple[bool, ...] = ()
    failed: tuple[str, ...] = ()
    weak: tuple[Size, ...] = ()

    @property
    def count(self) -> str:
        """Such as "3 of 4 seeds", or "0 of 1 seed, and 1 of 1 seed that took only some tests"."""
        counts = [_passing(self.whole)] if self.whole else []
        if self.partial:
            counts.append(f"{_passing(self.partial)} that took only some tests")
        return ", and ".join(counts) or "no runs"


def _passing(passes: tuple[bool, ...]) -> str:
    return f"{sum(passes)} of {len(passes)} {'seeds' if len(passes) > 1 else 'seed'}"


def outcome(
    claim: Claim, subject: Subject, seeds: pd.DataFrame, best: pd.Series, sizes: Sequence[Size] = ()
) -> Outcome:
    """Judge one recipe. `seeds` has a line of numbers per seed, and `best` the best model's.

    A claim is replicated if its subject passes every test and none of its effects is weak. It is
    not reproduced if no test passes, no seed passes them all, and no effect is positive.
    """
    by_seed = claim.results(seeds).dropna(how="all")
    if by_seed.empty:
        return Outcome(TOO_FEW)
    if subject == "every seed":
        results = by_seed.min()
    else:
        numbers = seeds.mean() if subject == "the mean" else best
        results = claim.results(numbers.to_frame().T).iloc[0]

    passes, is_complete = by_seed.all(axis=1), by_seed.notna().all(axis=1)
    taken, weak = results.dropna().astype(bool), tuple(size for size in sizes if size.weakness)
    if taken.any() and not taken.all():
        verdict = PARTLY
    elif results.isna().any():
        verdict = TOO_FEW
    elif taken.all():
        verdict = PARTLY if weak else REPLICATED
    else:
        has_support = (passes & is_complete).any() or any(size.ours > 0 for size in sizes)
        verdict = PARTLY if has_support else NOT_REPRODUCED
    whole, partial = tuple(passes[is_complete]), tuple(passes[~is_complete])
    return Outcome(verdict, whole, partial, tuple(taken.index[~taken]), weak)


@dataclass(frozen=True, eq=False)
class Replication(Verdict):
    """`deciding` has the outcomes under the source's own training, and `others` the rest.

    `comparison` is the source's values beside ours, as text, and `note` what a reader needs in
    order to compare them.
    """

    subject: Subject
    deciding: dict[str, Outcome]
    others: dict[str, Outcome]
    comparison: pd.DataFrame
    note: str = ""

    @property
    def verdict(self) -> str:
        """What the deciding recipes agree on, of those that have the runs."""
        verdicts = {outcome.verdict for outcome in self.deciding.values()} - {TOO_FEW}
        if len(verdicts) > 1:
            return DEPENDS
        return verdicts.pop() if verdicts else TOO_FEW

    @property
    def basis(self) -> str:
        """Such as "paper: replicated, 3 of 4 seeds"."""
        return "; ".join(
            f"{recipe}: {outcome.verdict}, {outcome.count}"
            for recipe, outcome in self.deciding.items()
        )

    @property
    def outcomes(self) -> list[dict[str, object]]:
        """Those of the recipes that have runs, as a report stores them."""
        return [
            {"recipe": recipe, "decides": recipe in self.deciding, "verdict": outcome.verdict}
            | {"count": outcome.count, "failed": outcome.failed, "partial": bool(outcome.partial)}
            | {"weak": [(size.name, size.weakness) for size in outcome.weak]}
            for recipe, outcome in (self.deciding | self.others).items()
            if outcome.whole or outcome.partial
        ]

    @property
    def summary(self) -> dict[str, object]:
        """The verdict's line, with each recipe's outcome."""
        line = super().summary | {"judged_on": self.subject}
        for recipe, outcome in (self.deciding | self.others).items():
            line[f"{recipe}_verdict"] = outcome.verdict
            line[f"{recipe}_seeds"] = outcome.count
            line[f"{recipe}_fails"] = " and ".join(outcome.failed)
            line[f"{recipe}_weak"] = "; ".join(f"{x.name}: {x.weakness}" for x in outcome.weak)
        return line | {"rule": " and ".join(self.claim.tests), "notes": self.note}
