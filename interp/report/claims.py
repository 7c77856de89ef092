"""A claim is a statement with a pass rule. Its verdict is computed from a line per seed."""

from dataclasses import dataclass

import pandas as pd

from interp.errors import InputError


@dataclass(frozen=True)
class Claim:
    """A statement, and the tests that a seed must pass for it to hold.

    Attributes:
        number: Its place in the report.
        statement: What is claimed, in a sentence.
        tests: Conditions on a table's columns, for `DataFrame.eval`. A seed must pass all.
        statistic: What those columns mean.
        reported: What the claim's source found.
        part: A letter, if several claims share the number.

    Examples:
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
    part: str = ""

    @property
    def label(self) -> str:
        """The number and the part, such as "16a"."""
        return f"{self.number}{self.part}"

    def judge(self, table: pd.DataFrame | None = None) -> "Verdict":
        """Judge each seed. A test of a NaN, which stands for a run that is missing, is left out.

        Args:
            table: A line per seed, with `recipe`, `seed` and the columns that the tests read.

        Returns:
            The verdict on the seeds that could take a test.

        Raises:
            InputError: If a column is missing.
        """
        if table is None or table.empty:
            return Verdict(self, pd.DataFrame({"recipe": [], "seed": [], "holds": []}))
        if not {"recipe", "seed"} <= set(table.columns):
            raise InputError("A claim is judged on a table with the columns recipe and seed.")
        results = self.results(table)
        judged = table.assign(
            holds=results.all(axis=1).astype(bool), tests_run=results.notna().sum(axis=1)
        )
        return Verdict(self, judged[judged["tests_run"] > 0].reset_index(drop=True))

    def results(self, table: pd.DataFrame) -> pd.DataFrame:
        """Put each line of a table to each test.

        Args:
            table: Has the columns that the tests read.

        Returns:
            A column per test: true, false, or NA where a number that it needs is NaN.

        Raises:
            InputError: If a column is missing.
        """
        nullable = table.select_dtypes(["number", "bool"]).astype("Float64")
        try:
            return pd.DataFrame({test: nullable.eval(test, engine="python") for test in self.tests})
        except pd.errors.UndefinedVariableError as error:
            columns = ", ".join(nullable.columns)
            raise InputError(f"Claim {self.label}: {error}. Choose from: {columns}.") from None


@dataclass(frozen=True, eq=False)
class Verdict:
    """What `Claim.judge` found. An experiment may return it.

    Attributes:
        claim: What was judged.
        table: A line per seed: its numbers, whether the claim `holds`, and the `tests_run`.
    """

    claim: Claim
    table: pd.DataFrame

    @property
    def verdict(self) -> str:
        """One of "holds", "holds in some seeds", "does not hold" and "not run".

        It is "holds in part" if every seed passes, but none has the runs for every test.
        """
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

    @property
    def summary(self) -> dict[str, object]:
        """Its line in a report's table of verdicts."""
        claim = {"claim": self.claim.label, "statement": self.claim.statement}
        return {**claim, "verdict": self.verdict, "basis": self.basis}
