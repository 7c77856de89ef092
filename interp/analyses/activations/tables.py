"""Choose columns of `meta`, and say in a table of results where its activations came from."""

from collections.abc import Iterable

import pandas as pd

from interp.analyses.activations.core import Activations
from interp.errors import InputError, check_choices


def columns_of(meta: pd.DataFrame, names: str | Iterable[str]) -> pd.DataFrame:
    return meta[check_choices("column", names, meta.columns)]


def feature_names(acts: Activations, argument: str) -> list[str]:
    """The default for an argument that names columns, which only a suite can give."""
    if acts.suite is None:
        raise InputError(
            f"These activations have no suite to take features from. Name columns with {argument}=."
        )
    return acts.suite.feature_names


def with_origin(table: pd.DataFrame, acts: Activations) -> pd.DataFrame:
    """A table of results, with the site, intervention, model, sample and mode of `acts`."""
    names = {"site": acts.site, "intervention": acts.intervention} | acts.measured_on
    return table.assign(**{name: names[name] for name in names if name not in table})
