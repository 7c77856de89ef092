"""A section of the report: its claims' findings with their figures, and their verdicts."""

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
from interp.views.pages.view import View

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
    """A figure with the table of what it draws, or a view, which has its own."""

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
    # A view is of no use in a closed fold.
    opened = panels[:1] + [panel for panel in panels[1:] if isinstance(panel.picture, View)]
    results: dict[str, Any] = {"finding": findings[0], **notices(known)}
    results |= leading[0].figure(lead.title) | _pictures(opened)
    for index in range(1, len(claims)):
        results |= {f"finding {index + 1}": findings[index], **leading[index].figure(lead.title)}
    folded = [panel for panel in panels[1:] if not isinstance(panel.picture, View)]
    results |= verdicts | {"More figures": _pictures(folded)}
    for study in known if lead.full else ():
        if study is not lead:
            suffix = f", {study.title} recipe"
            results[f"Under the {study.title} recipe"] = _pictures(_panels(draw, study), suffix)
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


def _panels(draw: Panels, study: Study) -> list[Panel]:
    """Those that come before the first whose runs are missing."""
    panels: list[Panel] = []
    with suppress(MissingRun):
        for panel in draw(study):
            panels.append(panel)
    return panels


def _pictures(panels: Sequence[Panel], suffix: str = "") -> dict[str, Any]:
    return {
        f"{name}{suffix}\n{caption}": picture if data is None else (picture, data)
        for name, caption, picture, data in panels
    }
