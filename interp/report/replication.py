"""A published claim, judged in the way that its source reports it, for each recipe."""

from dataclasses import dataclass, field
from typing import Literal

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


@dataclass(frozen=True)
class Outcome:
    """A verdict under one recipe.

    `whole` says of each seed that has the runs for every test whether it passes, and `partial` of
    each other seed whether it passes those that it can take. `failed` has the subject's failures.
    """

    verdict: str
    whole: tuple[bool, ...] = ()
    partial: tuple[bool, ...] = ()
    failed: tuple[str, ...] = ()

    @property
    def count(self) -> str:
        """Such as "3 of 4 seeds", or "0 of 1 seed, and 1 of 1 seed on part of the rule"."""
        counts = [
            f"{sum(passes)} of {len(passes)} seed{'s' * (len(passes) > 1)}{extent}"
            for passes, extent in ((self.whole, ""), (self.partial, " on part of the rule"))
            if passes
        ]
        return ", and ".join(counts) or "no runs"


def outcome(claim: Claim, subject: Subject, seeds: pd.DataFrame, best: pd.Series) -> Outcome:
    """Judge one recipe. `seeds` has a line of numbers per seed, and `best` the best model's.

    A claim is replicated if its subject passes every test. It is partly replicated if its subject
    passes some tests and fails others, or if it fails but some seed passes them all.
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
    taken = results.dropna().astype(bool)
    if taken.any() and not taken.all():
        verdict = PARTLY
    elif results.isna().any():
        verdict = TOO_FEW
    elif taken.all():
        verdict = REPLICATED
    else:
        verdict = PARTLY if (passes & is_complete).any() else NOT_REPRODUCED
    whole, partial = tuple(passes[is_complete]), tuple(passes[~is_complete])
    return Outcome(verdict, whole, partial, failed=tuple(taken.index[~taken]))


def _agreed(outcomes: dict[str, Outcome]) -> str:
    """What the recipes agree on, of those that have the runs."""
    verdicts = {outcome.verdict for outcome in outcomes.values()} - {TOO_FEW}
    if len(verdicts) > 1:
        return DEPENDS
    return verdicts.pop() if verdicts else TOO_FEW


@dataclass(frozen=True, eq=False)
class Replication(Verdict):
    """`deciding` has the outcomes under the source's own training, and `others` the rest.

    `comparison` is the source's values beside ours, as text. Of the rule as it was first written,
    `uncorrected` has the deciding outcomes if it was changed since, and `first` the count over
    every seed of every recipe. `notes` say what was known before it, or changed after.
    """

    subject: Subject
    deciding: dict[str, Outcome]
    others: dict[str, Outcome]
    comparison: pd.DataFrame
    first: Verdict
    notes: list[str] = field(default_factory=list)
    uncorrected: dict[str, Outcome] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        """What the deciding recipes agree on, of those that have the runs."""
        return _agreed(self.deciding)

    @property
    def uncorrected_verdict(self) -> str:
        """What the verdict would be, had the rule been left as it was first written."""
        return _agreed(self.uncorrected or self.deciding)

    @property
    def basis(self) -> str:
        """Such as "paper: replicated, 3 of 4 seeds"."""
        return "; ".join(
            f"{recipe}: {outcome.verdict}, {outcome.count}"
            for recipe, outcome in self.deciding.items()
        )

    @property
    def summary(self) -> dict[str, object]:
        """The verdict's line, with each recipe's outcome and that of the first rule."""
        line = super().summary | {"judged_on": self.subject}
        for recipe, outcome in (self.deciding | self.others).items():
            line[f"{recipe}_verdict"] = outcome.verdict
            line[f"{recipe}_seeds"] = outcome.count
            line[f"{recipe}_fails"] = " and ".join(outcome.failed)
        return line | {
            "rule": " and ".join(self.claim.tests),
            "first_rule": " and ".join(self.first.claim.tests),
            "first_rule_verdict": self.uncorrected_verdict,
            "first_rule_pooled": self.first.verdict,
            "first_rule_pooled_basis": self.first.basis,
            "notes": " ".join(self.notes),
        }
