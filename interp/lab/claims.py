"""A claim is a statement with a pass rule. Its verdict is computed from a line per seed."""

from dataclasses import dataclass

import pandas as pd

from interp.errors import InputError


@dataclass(frozen=True)
class Claim:
    """`tests` are conditions on a table's columns, for `DataFrame.eval`. A seed must pass all.

    `statistic` says what the columns mean, and `reported` what the claim's source found.

    >>> claim = Claim(1, "It learns.", ["accuracy > 0.9"], "Item accuracy.", "99%")
    >>> seeds = pd.DataFrame({"recipe": "fast", "seed": [0, 1], "accuracy": [0.95, 0.5]})
    >>> claim.judge(seeds).verdict
    'holds in some seeds'
    """

    number: int
    statement: str
    tests: list[str]
    statistic: str
    reported: str

    def judge(self, table: pd.DataFrame | None = None) -> "Verdict":
        """A test of a NaN, which stands for a run that is missing, is left out."""
        if table is None or table.empty:
            return Verdict(self, pd.DataFrame({"recipe": [], "seed": [], "holds": []}))
        if not {"recipe", "seed"} <= set(table.columns):
            raise InputError("A claim is judged on a table with the columns recipe and seed.")
        nullable = table.select_dtypes(["number", "bool"]).astype("Float64")
        try:
            results = pd.DataFrame({t: nullable.eval(t, engine="python") for t in self.tests})
        except pd.errors.UndefinedVariableError as error:
            columns = ", ".join(nullable.columns)
            raise InputError(f"Claim {self.number}: {error}. Choose from: {columns}.") from None
        judged = table.assign(
            holds=results.all(axis=1).astype(bool), tests_run=results.notna().sum(axis=1)
        )
        return Verdict(self, judged[judged["tests_run"] > 0].reset_index(drop=True))


@dataclass(frozen=True, eq=False)
class Verdict:
    claim: Claim
    table: pd.DataFrame

    @property
    def verdict(self) -> str:
        holds = self.table["holds"]
        if holds.empty:
            return "not run"
        if not holds.all():
            return "holds in some seeds" if holds.any() else "does not hold"
        is_whole = self.table["tests_run"] == len(self.claim.tests)
        return "holds" if is_whole.any() else "holds in part"

    @property
    def basis(self) -> str:
        """Such as "fast: 3 of 4 seeds; paper: 1 of 1 seeds, in part"."""
        return "; ".join(
            f"{recipe}: {lines['holds'].sum()} of {len(lines)} seeds"
            + (", in part" if (lines["tests_run"] < len(self.claim.tests)).any() else "")
            for recipe, lines in self.table.groupby("recipe")
        )
