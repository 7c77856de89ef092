"""Tokens in circuitsvis, painted by a neuron, a latent or a probe."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from interp import limits
from interp.analyses.activations.alignment import aligned
from interp.analyses.activations.core import Activations, check_collected
from interp.analyses.activations.tables import columns_of
from interp.analyses.probes.fitted import Probe
from interp.errors import InputError, check_choice
from interp.tasks import PAD
from interp.views import words
from interp.views.pages.view import View

_MOST_ON_A_PAGE = 200_000
NOT_COLLECTED = -1
_GAP = "…"
Columns = list[tuple[str, np.ndarray]]


class Text(NamedTuple):
    """One sequence. `lines` has each token's row of the activations, or `NOT_COLLECTED`."""

    title: str
    tokens: list[str]
    lines: list[int]


@dataclass(frozen=True, eq=False)
class Painting:
    """One neuron's, latent's or class's sequences, with NaN for a token that has no value."""

    name: str
    largest: float
    texts: list[Text]
    values: list[np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class TokenView(View):
    """circuitsvis's coloured tokens. They need no network, saved or in a notebook.

    Attributes:
        paintings: What is shown for each of the values.
        site: Where the activations were read, in words.
        intervention: What was being done to the model.
        n_sequences: How many there were to choose from.
        is_prose: Whether the tokens are pieces of text, which bring their own spaces.
    """

    title = "Tokens"
    template = "token_view.html"

    paintings: list[Painting]
    site: str
    intervention: str
    n_sequences: int
    is_prose: bool

    @property
    def table(self) -> pd.DataFrame:
        """A line per painted token: the values' `name`, `sequence`, `token` and `value`.

        `line` is the token's row of the activations, counted from 0.
        """
        lines = [
            (painting.name, text.title, line, token, value)
            for painting in self.paintings
            for text, values in zip(painting.texts, painting.values, strict=True)
            for token, line, value in zip(text.tokens, text.lines, values, strict=True)
            if line != NOT_COLLECTED
        ]
        return pd.DataFrame(lines, columns=["name", "sequence", "line", "token", "value"])

    @property
    def props(self) -> list[dict[str, object]]:
        """For the page: each painting, with its numbers to four digits."""
        return [
            {
                "name": painting.name,
                "largest": _rounded(painting.largest),
                "texts": [
                    {"title": text.title, "tokens": text.tokens, "values": list(map(_rounded, row))}
                    for text, row in zip(painting.texts, painting.values, strict=True)
                ],
            }
            for painting in self.paintings
        ]

    def __repr__(self) -> str:
        names = [painting.name for painting in self.paintings]
        listed = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
        return (
            f"TokenView({listed}; {len(self.paintings[0].texts)} of {self.n_sequences} sequences)"
        )


def view_tokens(
    acts: Activations, values: Any, *, top: int | None = 10, token: str | None = None
) -> TokenView:
    """Max-activating examples: tokens coloured by a neuron, a latent, a probe or any other number.

    Args:
        acts: From `collect`, `collect_text` or `Activations.from_arrays`, mapped or selected. With
            `collect`, the tokens that were left out are shown unpainted.
        values: A dimension of `acts`, or a list of them. A `Probe`, for each class's probability or
            a regression's prediction. A column of `acts.meta`, by name. An array or a tensor with
            a number or a row for each activation, or a Series or DataFrame, which goes by index.
            Or a dict of any of these. NaN is left unpainted.
        top: If there are more sequences than this, each of the values shows those in which it is
            furthest from zero. None shows all, in order.
        token: The column of `acts.meta` to show as the tokens, if not "token" or the items.

    Returns:
        A view that shows in a notebook, and has `save(path)` and `table`.

    Raises:
        InputError: For values that do not fit `acts`, no column of tokens, or too large a page.

    Examples:
        >>> import interp
        >>> model = interp.load("six-task")
        >>> acts = interp.collect(model, model.suite.sample(5, 6), "blocks.0.mlp.hook_post")
        >>> interp.view_tokens(acts, [3, 7])
        TokenView(neuron 3, neuron 7; 10 of 30 sequences)
    """
    check_collected(acts)
    if top is not None:
        limits.check_whole("top", top)
    columns = named_values(acts, values)
    sequences = find_sequences(acts)
    size = len(columns) * sum(sorted(map(len, sequences), reverse=True)[:top])
    limits.check_size("The painted tokens", size, _MOST_ON_A_PAGE, "Lower top=, or choose fewer.")

    texts: dict[int, Text] = {}
    paintings = []
    for name, column in columns:
        chosen = _strongest(column, sequences, top)
        texts |= {i: read_text(acts, sequences[i], token) for i in chosen if i not in texts}
        shown = [texts[index] for index in chosen]
        padded = np.append(column, np.nan)  # where NOT_COLLECTED points
        painted = [padded[text.lines] for text in shown]
        largest = float(np.nanmax(np.abs(column), initial=0))
        paintings.append(Painting(name, largest, shown, painted))
    is_prose = any(piece.startswith(" ") for text in texts.values() for piece in text.tokens)
    return TokenView(paintings, words.site(acts.site), acts.intervention, len(sequences), is_prose)


def _strongest(column: np.ndarray, sequences: list[np.ndarray], top: int | None) -> list[int]:
    if top is None or len(sequences) <= top:
        return list(range(len(sequences)))
    starts = np.cumsum([0, *map(len, sequences[:-1])])
    sizes = np.nan_to_num(np.abs(column), nan=-1)[np.concatenate(sequences)]
    return np.argsort(-np.maximum.reduceat(sizes, starts), kind="stable")[:top].tolist()


def _rounded(value: float) -> float | None:
    return None if np.isnan(value) else float(f"{value:.4g}")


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
    if column is None and acts.batch and acts.tokens is not None and {"row", "pos"} <= set(meta):
        row = acts.tokens[int(first["row"])]
        tokens = acts.batch.suite.vocab.token_names(row[row != PAD])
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


def named_values(acts: Activations, values: Any) -> Columns:
    if isinstance(values, Probe):
        return _of_a_probe(acts, values)
    if isinstance(values, Mapping) and values:
        return _of_a_dict(acts, values)
    if isinstance(values, str):
        return _of_an_array(acts, columns_of(acts.meta, values))
    if (dimensions := _as_dimensions(acts, values)) is not None:
        noun = "neuron" if acts.site.endswith(("mlp.hook_pre", "mlp.hook_post")) else "dimension"
        return [(f"{noun} {index}", acts.values[:, index].astype(float)) for index in dimensions]
    return _of_an_array(acts, values)


def _of_a_dict(acts: Activations, values: Mapping[Any, Any]) -> Columns:
    """A key names its one column, or goes before the names of its several."""
    named = []
    for key, entry in values.items():
        columns = named_values(acts, entry)
        for name, column in columns:
            named.append((str(key) if len(columns) == 1 else f"{key}: {name}", column))
    return named


def _as_dimensions(acts: Activations, values: Any) -> list[int] | None:
    """A whole number, or a list of different ones. Anything else is a number for each token."""
    if isinstance(values, np.ndarray | Tensor) and values.ndim == 0:  # as argmax returns
        values = values.item()
    chosen = list(values) if isinstance(values, list | tuple | range) else [values]
    are_whole = all(isinstance(index, Integral) and not isinstance(index, bool) for index in chosen)
    if not chosen or not are_whole or len(set(chosen)) < len(chosen):
        return None
    width = acts.values.shape[1]
    outside = [index for index in chosen if not 0 <= index < width]
    if isinstance(values, list | tuple | range) and len(chosen) == len(acts):
        if outside:
            return None
        raise InputError(
            f"These {len(chosen)} whole numbers could be dimensions, or a value for each token. "
            "Pass acts.values[:, dimensions], or np.array(values)."
        )
    if outside:
        raise InputError(f"There is no dimension {outside[0]}. Choose from 0 to {width - 1}.")
    return chosen


def _of_an_array(acts: Activations, values: Any) -> Columns:
    names = None
    if isinstance(values, pd.Series | pd.DataFrame):
        table = pd.DataFrame(values)
        is_named = isinstance(values, pd.DataFrame) or values.name is not None
        names = list(map(str, table.columns)) if is_named else None
        # Without its columns' names, as a function of a column is not that column.
        values = aligned(table.set_axis(range(table.shape[1]), axis=1), acts.meta, "The values")
    matrix = _as_numbers(values)
    if matrix.ndim not in (1, 2) or len(matrix) != len(acts) or matrix.size == 0:
        raise InputError(
            f"Pass {len(acts)} values or rows of values, one for each activation, not shape "
            f"{matrix.shape}. To choose dimensions, pass an int or a list of different ints."
        )
    if np.isinf(matrix).any():
        raise InputError("The values hold infinity, which has no colour. Clip it, or make it NaN.")
    columns = matrix.reshape(len(acts), -1).T
    if names is None:
        names = ["value"] if len(columns) == 1 else [f"column {i}" for i in range(len(columns))]
    return list(zip(names, columns, strict=True))


def _as_numbers(values: Any) -> np.ndarray:
    try:
        if isinstance(values, pd.DataFrame):
            return values.to_numpy(dtype=float, na_value=np.nan)
        if isinstance(values, Tensor):
            return values.detach().cpu().double().numpy()
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise InputError(
            "Tokens are painted by numbers. Pass dimensions, a probe, or a number for each token."
        ) from None


def _of_a_probe(acts: Activations, probe: Probe) -> Columns:
    """Each class's probability, or its score if the estimator has none. Or a regression's value."""
    target = str(probe.scores["target"].iloc[0])
    predicted = probe.predict(acts)
    if probe.classes is None:
        columns = predicted.reshape(len(acts), -1).T
        if len(columns) == 1:
            return [(f"predicted {target}", columns[0])]
        return [(f"predicted {target} {index}", column) for index, column in enumerate(columns)]
    if predicted.ndim > 1 and predicted.shape[1] > 1:
        raise InputError("This probe has several targets. Fit one for each, and pass a dict.")
    if hasattr(probe.estimator, "predict_proba"):
        kind, scores = "probability", probe._adapters[0].predict_proba(acts.values)
    else:
        kind, scores = "score", acts.values @ probe.weights.T + probe.bias
    value_names = acts.suite.vocab.value_names if acts.suite else {}
    of_target = value_names.get(target) or value_names.get(target.removeprefix("next_"), ())
    known = dict(enumerate(of_target))
    names = [f"{kind} of {target} = {known.get(label, label)}" for label in probe.classes]
    return list(zip(names, scores.T, strict=True))
