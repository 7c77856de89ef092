"""The sequences that some activations were read from, as tokens to show."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from interp.analyses import Activations
from interp.errors import InputError, check_choice
from interp.tasks.text import token_names

NOT_COLLECTED = -1
_GAP = "…"


class Text(NamedTuple):
    """One sequence. `lines` has each token's row of the activations, or `NOT_COLLECTED`."""

    title: str
    tokens: list[str]
    lines: list[int]


def find_sequences(acts: Activations) -> list[np.ndarray]:
    """Each sequence's rows of the activations, in the order of its tokens."""
    meta = acts.meta.reset_index(drop=True)
    keys = [meta[name] for name in _naming_columns(acts)] or [pd.Series(0, meta.index)]
    if "pos" in meta:  # one prompt may be in the table twice
        keys.append(meta.groupby([*keys, meta["pos"]], dropna=False, observed=True).cumcount())
    numbers = meta.groupby(keys, sort=False, dropna=False, observed=True).ngroup().to_numpy()
    places = pd.factorize(meta["pos"], sort=True)[0] if "pos" in meta else np.arange(len(meta))
    order = np.lexsort([places, numbers])
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)


def read_text(acts: Activations, lines: np.ndarray, column: str | None) -> Text:
    meta = acts.meta.iloc[lines]
    first = meta.iloc[:1].to_dict("records")[0]
    title = ", ".join(
        str(first[name]) if name == "task" else f"{name} {first[name]}"
        for name in _naming_columns(acts)
    )
    if column is None and acts.batch is not None and {"row", "pos"} <= set(meta):
        tokens = token_names(acts.batch.suite, acts.batch[int(first["row"])].tokens[0])
        by_place = dict(zip(meta["pos"], lines.tolist(), strict=True))
        return Text(title, tokens, [by_place.get(at, NOT_COLLECTED) for at in range(len(tokens))])

    tokens = _tokens(acts, meta, column)
    if "text" in meta and not "".join(tokens).endswith(str(first["text"])):
        title += f": {first['text']}"
    shown = list(_with_gaps(meta, tokens, lines.tolist()))
    return Text(title, [token for token, _ in shown], [line for _, line in shown])


def _naming_columns(acts: Activations) -> list[str]:
    """The columns that say which sequence a token is in. A group may hold several prompts."""
    candidates = ["row" if acts.suite else "prompt", acts.group]
    names = [name for name in candidates if name in acts.meta][:1]
    return [*names, "task"] if "task" in acts.meta and "task" not in names else names


def _tokens(acts: Activations, meta: pd.DataFrame, column: str | None) -> list[str]:
    if column is not None:
        check_choice("column", column, meta.columns)
        return list(map(str, meta[column]))
    if acts.suite is not None and {*acts.suite.feature_names, "label"} <= set(meta):
        value_names = acts.suite.vocab.value_names
        has_labels = acts.suite.labels != "none"
        return [_item_name(line, value_names, has_labels) for line in meta.to_dict("records")]
    for name in ("token", acts.item):
        if name in meta:
            return list(map(str, meta[name]))
    raise InputError("No column says what each token is. Name one with token=, as in token='word'.")


def _item_name(line: dict, value_names: dict, has_labels: bool) -> str:
    """For a suite's activations that were loaded from a file, and so have no batch."""
    if pd.isna(line["label"]):
        return f"<{line.get('task') if line.get('role') == 'task' else line.get('role')}>"
    words = [values[int(line[feature])] for feature, values in value_names.items()]
    return " ".join([*words, f"#{line['label']}"] if has_labels else words)


def _with_gaps(
    meta: pd.DataFrame, tokens: list[str], lines: list[int]
) -> Iterator[tuple[str, int]]:
    """With a mark wherever positions are skipped."""
    has_places = "pos" in meta and meta["pos"].dtype.kind in "iu" and meta["pos"].notna().all()
    places = meta["pos"].to_numpy(dtype=int) if has_places else np.arange(len(meta))
    for token, line, step in zip(tokens, lines, np.diff(places, prepend=-1), strict=True):
        if step > 1:
            yield _GAP, NOT_COLLECTED
        yield token, line
