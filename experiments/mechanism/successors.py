"""The last layer's QK and OV tables: which value a head attends to, and the logits it adds."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.special import softmax

import interp
from experiments.mechanism.division import HeadsByKey
from experiments.mechanism.steps import Steps
from interp.analyses.attention.table_fit import HeadTables, fit_tables
from interp.tasks.sort_keys import column_of, sort_keys


def read_tables(model: interp.Transformer, steps: Steps, jointly: bool = False) -> HeadTables:
    """`jointly` adds a term for each combination of the task's keys."""
    fields = tuple(map(column_of, steps.keys))
    interactions = (fields,) if jointly and len(fields) > 1 else ()
    return fit_tables(model, steps.batch, model.cfg.n_layers - 1, interactions)


def value_table(tables: HeadTables, head: str, key: str) -> Float[np.ndarray, "current input"]:
    """A head's score for each value of an input item, given the current item's, less its mean."""
    vocab = tables.query_terms.suite.vocab
    values, item = vocab.fields[column_of(key)], vocab.fields["kind"].start + vocab.item_kind
    scores = tables.scores[tables.heads.index(head)]
    cells = scores[values, values] + scores[item, values]
    return cells - cells.mean(axis=1, keepdims=True)


def loudness(tables: HeadTables) -> pd.Series:
    """What each head adds to the logit of a feature value that it attends to, on average."""
    values = np.arange(tables.query_terms.suite.vocab.fields["label"].start)
    return pd.Series(tables.logits[:, values, values].mean(axis=1), tables.heads)


def loudest(tables: HeadTables, heads: list[str]) -> str:
    return str(loudness(tables)[heads].idxmax())


def successor_lines(tables: HeadTables, task: interp.Task, serving: HeadsByKey) -> pd.DataFrame:
    """A line per key that has heads.

    Of the `values` that have a next one, `best_head` counts those for which one head scores the
    next highest, and `any_head` those for which some head does. `nearer` is how often the loudest
    head scores the nearer of two later values higher. `successor` is the softmax weight of the next
    value, in the head that gives it most, as a mean over values. `loudness` is summed over heads.
    """
    lines = []
    for key, direction in sort_keys(tables.query_terms.suite, task).items():
        if not (heads := serving[key]):
            continue
        cells = {head: value_table(tables, head, key)[::direction, ::direction] for head in heads}
        prefers = np.stack([prefers_next(table) for table in cells.values()])
        lines.append(
            {"task": task.name, "key": key, "heads": " ".join(heads), "values": prefers.shape[1]}
            | {"best_head": prefers.sum(axis=1).max(), "any_head": prefers.any(axis=0).sum()}
            | {"nearer": prefers_nearer(cells[loudest(tables, heads)])}
            | {"successor": np.max([*map(weight_on_next, cells.values())], axis=0).mean()}
            | {"loudness": loudness(tables)[heads].sum()}
        )
    return pd.DataFrame(lines)


def prefers_next(cells: Float[np.ndarray, "value value"]) -> Bool[np.ndarray, " current"]:
    return cells.argmax(axis=1)[:-1] == np.arange(1, len(cells))


def weight_on_next(cells: Float[np.ndarray, "value value"]) -> Float[np.ndarray, " current"]:
    return softmax(cells, axis=1).diagonal(1)


def prefers_nearer(cells: Float[np.ndarray, "value value"]) -> float:
    current, nearer, farther = np.ogrid[: len(cells), : len(cells), : len(cells)]
    in_order = (current < nearer) & (nearer < farther)
    is_higher = cells[current, nearer] > cells[current, farther]
    return float(is_higher[in_order].mean()) if in_order.any() else np.nan
