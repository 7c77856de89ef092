"""Score a method against what the testbed's cases know."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from interp.analyses.causal.circuits import Circuit
from interp.errors import InputError, check_choice, check_choices
from interp.testbed import grafts
from interp.testbed.cases import LENGTH, NAMES, Case, make_case
from interp.testbed.methods import METHODS

# Probes and erasers need far more lists than an ablation does.
ROWS = {"parts": 64, "features": 1_200}
# A trap's score is like an ordinary one within this share of the gap between used and unused.
_ALIKE = 1e-3


def score_method(
    method: str | Callable[..., Any],
    track: str | None = None,
    *,
    cases: str | Iterable[str] = NAMES,
    detail: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """Score an interpretability method on models whose truth is known, and which hold traps.

    The method is called once for each case and task, on a fresh copy of the model and a batch of
    that task. It gives a number for everything, higher for what is used. docs/testbed.md has the
    cases, the traps and the scores of our own methods.

    Args:
        method: On the track "parts", `method(model, batch)` gives a dict or a Series with each head
            and MLP, or a `Circuit`. On "features", `method(model, batch, site)` gives one with each
            feature and "label". Or one of ours: "zero", "mean" or "resample" ablation; "exact",
            "gradient" or "integrated" patching; "logit_attribution", "attention", "find_circuit",
            "probe", "erasure" or "random".
        track: "parts" or "features". By default "parts", unless the method named is for features.
        cases: Some of "written", "written with repeats", "trained 0" and "trained 1".
        detail: Give a line for each part or feature instead, with its `score`, whether it is
            `used` (NA if that is unclear), the `trap` that it is in, and whether it `fooled`.
        seed: Draws the batches, and rotates and shuffles the models.

    Returns:
        A line per `case` and `task`. `auroc` is the chance that something used is ranked above
        something unused, with ties as half. `fooled_by` names the traps that worked. `used`,
        `unused` and `left_out` are counts.

    Raises:
        InputError: If the method fails, leaves something out or gives no finite number for it. The
            message names the case.

    Examples:
        >>> scores = score_method("zero", cases="written")
        >>> scores[["task", "fooled_by"]].values[0].tolist()
        ['reverse', 'cancelling, twin']
    """
    is_for_features = isinstance(method, str) and method not in METHODS["parts"]
    if track is None:
        track = "features" if is_for_features and method in METHODS["features"] else "parts"
    check_choice("track", track, METHODS)
    name = method if isinstance(method, str) else getattr(method, "__name__", "your method")
    if not callable(method):
        check_choice(f"method for {track}:", method, METHODS[track])
        method = METHODS[track][method]

    tables = []
    for case in (make_case(name, seed) for name in check_choices("case", cases, NAMES)):
        for task in case.used[track]:
            lines = _judged(_scores(method, case, track, task, seed), case, track, task)
            tables.append(lines if detail else _summary(lines))
            tables[-1].insert(0, "task", task)
            tables[-1].insert(0, "case", case.name)
    return pd.concat(tables, ignore_index=True).assign(method=name, track=track, seed=seed)


def _scores(method: Callable[..., Any], case: Case, track: str, task: str, seed: int) -> pd.Series:
    model, names = case.model.copy(), list(case.used[track][task])
    batch = model.suite.sample(ROWS[track], LENGTH, seed=seed, task=task, purpose="testbed")
    place = f"On the case {case.name!r}, under {task}, the method"
    try:
        given = method(model, batch) if track == "parts" else method(model, batch, case.site)
    except Exception as error:
        raise InputError(f"{place} failed with {type(error).__name__}: {error}") from error

    if isinstance(given, Circuit):
        given = dict.fromkeys(names, 0) | {name: 1 for name, _ in given.links}
    if not isinstance(given, Mapping | pd.Series):
        raise InputError(f"{place} gave a {type(given).__name__}. Return a number for each name.")
    if missing := [name for name in names if name not in given]:
        raise InputError(f"{place} left out {', '.join(missing)}. Give each a number, if only 0.")
    if unknown := [str(name) for name in dict(given) if name not in names]:
        raise InputError(f"{place} scored {', '.join(unknown)}. Score only {', '.join(names)}.")
    scores = pd.Series({name: _as_number(given[name]) for name in names})
    for name in scores.index[~np.isfinite(scores)]:
        raise InputError(f"{place} gave {name} {given[name]!r}, which is not one finite number.")
    return scores


def _as_number(value: Any) -> float:
    is_one_value = hasattr(value, "item") and math.prod(value.shape) == 1
    number = value.item() if is_one_value else value
    return float(number) if isinstance(number, Real) else np.nan


def _judged(scores: pd.Series, case: Case, track: str, task: str) -> pd.DataFrame:
    """A trap's member fools a method that takes it for an ordinary one of the other kind."""
    lines = pd.DataFrame({"score": scores, "trap": case.traps[track]}).rename_axis("name")
    lines["used"] = pd.Series(case.used[track][task], dtype="boolean")
    # Twins are a trap only where they are used, and the other planted things only where not.
    lines.loc[((lines["trap"] == grafts.TWIN) != lines["used"]).fillna(True), "trap"] = ""

    known = lines.dropna(subset="used")
    given, is_used = known["score"], known["used"].astype(bool)
    used, unused = (given[(known["trap"] == "") & side].median() for side in (is_used, ~is_used))
    slack = _ALIKE * abs(used - unused)
    fooled = (given <= unused + slack).where(is_used, given >= used - slack) & (known["trap"] != "")
    if track == "parts":  # an ordinary unused feature may be there to read too, and is no control
        fooled &= (given - is_used.map({True: used, False: unused})).abs() > slack
    return lines.assign(fooled=fooled.reindex(lines.index, fill_value=False)).reset_index()


def _summary(lines: pd.DataFrame) -> pd.DataFrame:
    known = lines.dropna(subset="used")
    is_used = known["used"].astype(bool)
    line = {
        "auroc": roc_auc_score(is_used, known["score"]),
        "fooled_by": ", ".join(sorted(set(lines.loc[lines["fooled"], "trap"]))),
        "used": is_used.sum(),
        "unused": (~is_used).sum(),
        "left_out": len(lines) - len(known),
    }
    return pd.DataFrame([line])
