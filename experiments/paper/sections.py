"""A section of the report: its claims' findings, one figure, the verdicts, and the rest folded."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd

import interp
from experiments.measurements import RECOMPUTED, Arguments, describe, measurement
from experiments.paper.claims import Evidence, PaperClaim, gather, judge
from experiments.paper.study import PAPERS_RECIPES, MissingRun, SeedRuns, Study, studies
from experiments.presenting import pick
from interp.report.replication import DEPENDS

NOT_RUN = "The runs that this section needs are missing."
RECORDED = "The numbers are read from the records of the training runs."
_PARTLY_STORED = (
    "The figures were computed from the stored weights for this report. The claims' numbers are "
    "read from a file, which sortlens measure claims writes, and --full computes them again."
)

# The claims of every section that reads weights.
MEASURED_CLAIMS: list[PaperClaim] = []


def _seeds_and_best() -> dict[str, Arguments]:
    subjects = {}
    for study in studies(interp.Runs()):
        for seed, runs in (study.seeds | {"best": study.best}).items():
            if describe(runs)["weights"]:
                subjects[f"{study.recipe} {seed}"] = {"runs": runs}
    return subjects


def _claim_labels(_: Arguments) -> Arguments:
    return {"claims": sorted(claim.label for claim in MEASURED_CLAIMS)}


@measurement("claims", _seeds_and_best, depends_on=_claim_labels)
def claim_numbers(runs: SeedRuns) -> pd.DataFrame:
    lines = [
        (f"claim {claim.label}", name, value)
        for claim in MEASURED_CLAIMS
        for name, value in claim.numbers(runs).items()
    ]
    return pd.DataFrame(lines, columns=["claim", "number", "value"])


def _stored_or_measured(claim: PaperClaim, runs: SeedRuns) -> pd.Series:
    stored = claim_numbers.read(runs) if claim in MEASURED_CLAIMS and not runs.study.full else None
    if stored is None:
        return claim.numbers(runs)
    lines = pick(stored, claim=f"claim {claim.label}")
    return lines.set_index("number")["value"].rename_axis(None)


class Panel(NamedTuple):
    """A figure or a view, with the table that it was drawn from."""

    name: str
    caption: str
    picture: Any
    data: pd.DataFrame | None = None


# The first panel is the section's figure. Later ones are drawn only if they are asked for.
Panels = Callable[[Study], Iterator[Panel]]


def section(*claims: PaperClaim, source: str = RECOMPUTED) -> Callable[[Panels], interp.Experiment]:
    """Make an experiment of some claims, and of a function that draws one recipe's panels."""
    if source == RECOMPUTED:
        MEASURED_CLAIMS.extend(claims)

    def decorate(draw: Panels) -> interp.Experiment:
        def run(runs: interp.Runs, seed: int, full: bool) -> dict[str, Any]:
            return write_section(claims, draw, studies(runs, seed, full), source)

        functools.update_wrapper(run, draw, assigned=("__name__", "__doc__"))
        del run.__wrapped__  # type: ignore[attr-defined]  # so that its own signature counts
        return interp.experiment(run)

    return decorate


def write_section(
    claims: Sequence[PaperClaim], draw: Panels, recipes: Sequence[Study], source: str
) -> dict[str, Any]:
    evidence = {
        study.title: [gather(claim, study, _stored_or_measured) for claim in claims]
        for study in recipes
    }
    verdicts = {}
    for index, claim in enumerate(claims):
        by_recipe = {recipe: evidence[recipe][index] for recipe in evidence}
        verdicts[f"claim {claim.label}"] = judge(claim, by_recipe)
    known = [study for study in recipes if _known(evidence[study.title])]
    if not known:
        return {"finding": NOT_RUN, **verdicts}

    lead = max(known, key=lambda study: _known(evidence[study.title]))  # the first, if they tie
    panels = _panels(draw, lead)
    leading, has_recipe_in_words = evidence[lead.title], lead.title not in PAPERS_RECIPES
    findings = [
        _under(lead.title, measured.finding)
        if has_recipe_in_words or result.verdict == DEPENDS
        else measured.finding
        for measured, result in zip(leading, verdicts.values(), strict=True)
    ]
    results: dict[str, Any] = {
        "finding": findings[0],
        **notices(known),
        **_pictures(panels[:1]),
        **{f"finding {number}": finding for number, finding in enumerate(findings[1:], 2)},
        **verdicts,
        "More figures, and the data": _pictures(panels[1:]) | _data(panels),
    }
    for study in known if lead.full else ():
        if study is not lead:
            results[f"Under the {study.title} recipe"] = _under_another_recipe(draw, study)
    if source == RECOMPUTED and not lead.full and claim_numbers.read(lead.best) is not None:
        source = _PARTLY_STORED
    return results | {
        "source": f"The findings and figures are under the {lead.title} recipe. {source}"
    }


def notices(recipes: Sequence[Study]) -> dict[str, str]:
    """A paragraph on each recipe that was altered."""
    return {
        study.title: f"The {study.recipe} recipe was altered: {'; '.join(study.changes)}."
        for study in recipes
        if study.changes
    }


def _under(recipe: str, finding: str) -> str:
    return f"Under the {recipe} recipe, {finding[0].lower()}{finding[1:]}"


def _known(evidence: Sequence[Evidence]) -> int:
    return sum(measured.known_in_finding for measured in evidence)


def _under_another_recipe(draw: Panels, study: Study) -> dict[str, Any]:
    panels, suffix = _panels(draw, study), f", {study.title} recipe"
    return _pictures(panels, suffix) | _data(panels, suffix)


def _panels(draw: Panels, study: Study) -> list[Panel]:
    """Those that come before the first whose runs are missing."""
    panels: list[Panel] = []
    with suppress(MissingRun):
        for panel in draw(study):
            panels.append(panel)
    return panels


def _pictures(panels: Sequence[Panel], suffix: str = "") -> dict[str, Any]:
    return {f"{panel.name}{suffix}\n{panel.caption}": panel.picture for panel in panels}


def _data(panels: Sequence[Panel], suffix: str = "") -> dict[str, Any]:
    return {f"{panel.name}{suffix}: data": panel.data for panel in panels if panel.data is not None}
