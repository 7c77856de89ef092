"""The claims' numbers for every seed, recorded so that a report need not measure them.

`sortlens measure claims` writes the record, and `--full` ignores it.
"""

import functools
from collections.abc import Iterable, Sequence

import pandas as pd

from experiments.paper.claims import Evidence, PaperClaim, gather
from experiments.paper.study import Study
from experiments.presenting import pick
from experiments.records import record_file
from interp.digests import checksum
from interp.files import write_csv

RECORD = record_file("claims")
_BEST = "best"


def recorded(claim: PaperClaim, study: Study) -> Evidence | None:
    """What was measured on these very weights and samples, if it is in the record."""
    lines = pick(_record(), claim=claim.label, measured_on=_fingerprint(study))
    if study.full or lines.empty:
        return None
    numbers = lines.pivot(index="seed", columns="number", values="value")
    numbers = numbers[lines["number"].unique()].rename_axis(columns=None)
    seeds = numbers.drop(_BEST).rename(index=int).sort_index()
    return Evidence(claim, seeds, numbers.loc[_BEST], is_recorded=True)


def write_record(claims: Sequence[PaperClaim], studies: Iterable[Study]) -> None:
    tables = []
    for study in studies:
        for claim in claims:
            evidence = gather(claim, study)
            numbers = pd.concat([evidence.seeds, evidence.best.to_frame(_BEST).T])
            lines = numbers.reset_index(names="seed").melt("seed", var_name="number")
            source = {"recipe": study.recipe, "measured_on": _fingerprint(study)}
            tables.append(lines.assign(claim=claim.label, **source))
    columns = ["recipe", "measured_on", "claim", "seed", "number", "value"]
    write_csv(RECORD, pd.concat(tables)[columns].reset_index(drop=True))


@functools.cache
def _record() -> pd.DataFrame:
    return pd.read_csv(RECORD, dtype={"claim": str, "seed": str, "measured_on": str})


def _fingerprint(study: Study) -> str:
    """Of the recipe's kept weights and the samples' seed."""
    kept = pick(study.runs.table, recipe=study.recipe, has_weights=True)
    weights = [
        (name, seed, study.runs.records[name, study.recipe, seed]["weights_sha256"])
        for name, seed in zip(kept["name"], kept["seed"], strict=True)
    ]
    return checksum(repr([study.seed, sorted(weights)]).encode())[:16]
