"""Score a method against what the testbed's cases know."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from interp.analyses.causal.circuits import Circuit
from interp.analyses.causal.searches import faithfulness
from interp.errors import InputError, check_choice, check_choices, listed
from interp.model.passes import counting_tokens
from interp.tasks import Batch
from interp.testbed.cases import LENGTH, NAMES, Case, make_case
from interp.testbed.methods import METHODS, TRACKS

# Probes and erasers need far more lists than an ablation does, and a search of edges many passes.
ROWS = {"parts": 16, "edges": 8, "features": 400}
CIRCUIT_SIZES = (16, 32, 64, 128, 256)


def score_method(
    method: str | Callable[..., Any],
    track: str | None = None,
    *,
    cases: str | Iterable[str] = NAMES,
    detail: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """Score an interpretability method on models whose circuits are known, and which hold traps.

    The method is called for two tasks of each case, on a fresh copy of the model and a batch of
    that task. It gives a number for everything, higher for what is used. docs/testbed.md has the
    cases, the traps and the scores of our own methods.

    Args:
        method: `method(model, batch)` gives a dict or a Series: on the track "parts" with each head
            and MLP, or else a `Circuit`, and on "edges" with each of `model.edges`. On "features",
            `method(model, batch, site)` gives one with each feature and "label". Or the name of one
            of ours, such as "resample", "acdc" or "erasure".
        track: "parts", "edges" or "features". By default "parts", or the first that has a
            method of that name.
        cases: Some of "written", "written with repeats", "trained 0" and "trained 1".
        detail: Give a line for each `name` instead, with its `score`, whether it is `used` (NA if
            it is not scored), the `trap` that it is in, and whether it `fooled` the method.
        seed: Draws the gates, the traps and the batches, and rotates and shuffles the models.

    Returns:
        A line per `case` and `task`. `auroc` is the chance that something used is ranked above
        something unused, with ties as half. `fooled_by` names the traps that worked. `used`,
        `unused` and `left_out` are counts, and `passes` is the cost, in passes of the batch forward
        or backward. For edges, `faithfulness_64` and the like are the share of the model's right
        steps that the top 64 edges restore when all others are resampled.

    Raises:
        InputError: If the method leaves something out, or gives no number for it. An exception of
            the method's own passes through, with a note that names the case.

    Examples:
        >>> score_method("resample", cases="written")["fooled_by"].tolist()
        ['redundancy', 'redundancy']
    """
    name = method if isinstance(method, str) else getattr(method, "__name__", "your method")
    if track is None:
        having = [track for track in METHODS if isinstance(method, str) and name in METHODS[track]]
        track = having[0] if having else "parts"
    check_choice("track", track, METHODS)
    if not callable(method):
        check_choice(f"method for {track}:", method, METHODS[track])
        method = METHODS[track][method]

    tables = []
    for case in (make_case(name, seed) for name in check_choices("case", cases, NAMES)):
        for task, truth in case.truth(track).groupby("task", sort=False):
            sample = partial(case.model.suite.sample, length=LENGTH, seed=seed, task=task)
            scores, passes = _run(method, case, track, sample(ROWS[track], purpose="testbed"))
            lines = _judged(scores, truth)
            summary = _summary(lines) | {"passes": passes}
            if track == "edges" and not detail:
                unseen = sample(ROWS["parts"], purpose="faithfulness")
                summary |= faithfulness(case.model, unseen, scores, CIRCUIT_SIZES, seed)
            table = lines if detail else pd.DataFrame([summary])
            tables.append(table.assign(case=case.name, task=task).set_index(["case", "task"]))
    return pd.concat(tables).reset_index().assign(method=name, track=track, seed=seed)


def _run(method: Callable, case: Case, track: str, batch: Batch) -> tuple[pd.Series, float]:
    """The method's scores, and its cost in passes."""
    task, one_pass = batch.rows["task"][0], batch.tokens.numel() * len(case.model.blocks)
    site = [case.site(task)] if track == "features" else []
    place = f"On the case {case.name!r}, under {task}, the method for track={track!r}"
    try:
        with counting_tokens() as counts:
            given = method(case.model.copy(), batch, *site)
    except Exception as error:
        error.add_note(f"{place} raised this.")
        raise
    return _checked(given, TRACKS[track](case.model), place), round(sum(counts) / one_pass, 1)


def _checked(given: Any, names: list[str], place: str) -> pd.Series:
    if isinstance(given, Circuit):
        given = dict.fromkeys(names, 0) | {name: 1 for name, _ in given.links}
    if not isinstance(given, Mapping | pd.Series):
        raise InputError(f"{place} gave a {type(given).__name__}. Return a number for each name.")
    if unknown := [str(name) for name in dict(given) if name not in names]:
        raise InputError(f"{place} scored {listed(unknown)}. That track has {listed(names)}.")
    if missing := [name for name in names if name not in given]:
        raise InputError(f"{place} left out {listed(missing)}. Give each a number, if only 0.")
    scores = pd.Series({name: _as_number(given[name]) for name in names})
    if scores.isna().any():
        name = scores.isna().idxmax()
        raise InputError(f"{place} gave {name} {given[name]!r}, which is not one number.")
    return scores


def _as_number(value: Any) -> float:
    is_one_value = hasattr(value, "item") and math.prod(value.shape) == 1
    number = value.item() if is_one_value else value
    return float(number) if isinstance(number, Real) else np.nan


def _judged(scores: pd.Series, truth: pd.DataFrame) -> pd.DataFrame:
    """A trap's member fools a method if no threshold sets it apart from the other kind."""
    known = truth.set_index("name")[["trap", "used"]]
    score, used = scores[known.index], known["used"]
    too_low, too_high = score <= score[~used].max(), score >= score[used].min()
    known["fooled"] = too_low.where(used, too_high) & (known["trap"] != "")
    lines = scores.to_frame("score").join(known.astype({"used": "boolean", "fooled": "boolean"}))
    return lines.fillna({"trap": "", "fooled": False}).rename_axis("name").reset_index()


def _summary(lines: pd.DataFrame) -> dict[str, Any]:
    known = lines.dropna(subset="used")
    used = known["used"].astype(bool)
    return {
        "auroc": roc_auc_score(used, known["score"].rank()),  # it takes no infinite scores
        "fooled_by": ", ".join(sorted(set(lines.loc[lines["fooled"], "trap"]))),
        "used": used.sum(),
        "unused": (~used).sum(),
        "left_out": len(lines) - len(known),
    }
