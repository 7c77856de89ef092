"""A section of the report: its claims' findings, one figure, the verdicts, and the rest folded."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd

import interp
from experiments.paper.claims import Evidence, PaperClaim, gather, judge
from experiments.paper.study import MissingRun, Study, studies

NOT_RUN = "The runs that this section needs are missing."
RECORDED = "Every number here is read from the records of the training runs."
RECOMPUTED = "Every number here was computed from the stored weights for this report."


class Panel(NamedTuple):
    """A figure or a view, with the table that it was drawn from."""

    name: str
    caption: str
    picture: Any
    data: pd.DataFrame | None = None


# The first panel is the section's figure. Later ones are drawn only if they are asked for.
Panels = Callable[[Study], Iterator[Panel]]


def section(*claims: PaperClaim, source: str) -> Callable[[Panels], interp.Experiment]:
    """Make an experiment of some claims, and of a function that draws one recipe's panels."""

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
    evidence = [{study.recipe: gather(claim, study) for study in recipes} for claim in claims]
    verdicts = {
        f"claim {claim.claim.label}": judge(claim, by_recipe)
        for claim, by_recipe in zip(claims, evidence, strict=True)
    }
    known = [study for study in recipes if _known(evidence, study.recipe)]
    if not known:
        return {"finding": NOT_RUN, **verdicts}

    lead = max(known, key=lambda study: _known(evidence, study.recipe))  # the first, if they tie
    panels = _panels(draw, lead)
    results: dict[str, Any] = {
        "finding": " ".join(by_recipe[lead.recipe].finding for by_recipe in evidence),
        **_pictures(panels[:1]),
        **verdicts,
        "More figures, and the data": _pictures(panels[1:]) | _data(panels),
    }
    for study in (study for study in known if study is not lead):
        suffix = f", {study.recipe} recipe"
        panels = _panels(draw, study, None if study.full else 1)
        results[f"Under the {study.recipe} recipe"] = _pictures(panels, suffix) | _data(
            panels, suffix
        )
    return results | {"source": f"The finding is under the {lead.recipe} recipe. {source}"}


def _known(evidence: Sequence[Mapping[str, Evidence]], recipe: str) -> int:
    return sum(by_recipe[recipe].known_in_finding for by_recipe in evidence)


def _panels(draw: Panels, study: Study, most: int | None = None) -> list[Panel]:
    """Those that come before the first whose runs are missing."""
    panels: list[Panel] = []
    with suppress(MissingRun):
        for panel in itertools.islice(draw(study), most):
            panels.append(panel)
    return panels


def _pictures(panels: Sequence[Panel], suffix: str = "") -> dict[str, Any]:
    return {f"{panel.name}{suffix}\n{panel.caption}": panel.picture for panel in panels}


def _data(panels: Sequence[Panel], suffix: str = "") -> dict[str, Any]:
    return {f"{panel.name}{suffix}: data": panel.data for panel in panels if panel.data is not None}
