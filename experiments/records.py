"""Slow measurements, kept in artifacts/measurements so that a report need not repeat them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import interp
from experiments.presenting import pick
from interp.digests import digest
from interp.files import write_csv
from interp.runs.fingerprints import weight_bytes
from interp.runs.folders import ARTIFACTS
from interp.runs.records import Record

RECOMPUTED = "The numbers were computed from the stored weights for this report."


def record_file(name: str) -> Path:
    return ARTIFACTS / "measurements" / f"{name}.csv"


def weights_of(run: Record) -> str:
    """What a record's `weights` column calls this run."""
    return (run["weights_sha256"] or "")[:16]


def recorded_for(file: Path, runs: interp.Runs) -> pd.DataFrame:
    """A record's lines on weights that are among `runs`."""
    weights = [weights_of(run) for run in runs.records.values()]
    lines = pick(pd.read_csv(file, dtype={"weights": str}), weights=weights)
    return lines.drop(columns="weights")


@dataclass(frozen=True)
class Remembered:
    """A measurement of a model with a seed. It is read back only for those weights and seed."""

    name: str
    measure: Callable[[interp.Transformer, int], pd.DataFrame]

    def of(self, model: interp.Transformer, seed: int, afresh: bool) -> tuple[pd.DataFrame, str]:
        """The table, and a sentence on where it came from."""
        record = pd.read_csv(record_file(self.name), dtype={"measured_on": str})
        lines = pick(record, measured_on=_key(model, seed)).drop(columns="measured_on")
        if afresh or lines.empty:
            return self.measure(model, seed), RECOMPUTED
        source = f"The numbers are read from a record, which sortlens measure {self.name} writes."
        return lines.reset_index(drop=True), f"{source} --full computes them again."

    def write(self, models: Iterable[interp.Transformer], seed: int = 0) -> None:
        tables = [
            self.measure(model, seed).assign(measured_on=_key(model, seed)) for model in models
        ]
        write_csv(record_file(self.name), pd.concat(tables, ignore_index=True))


def _key(model: interp.Transformer, seed: int) -> str:
    return digest(weight_bytes(model), str(seed), size=16)
