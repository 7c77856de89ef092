"""How much of each answer is right."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from interp.evaluation.answers import Answers, decode_answers
from interp.evaluation.provenance import with_provenance
from interp.model.inputs import Lists, as_batch
from interp.model.transformer import Transformer
from interp.tasks import NA, Batch
from interp.tasks.vocabulary import Vocabulary

Columns = dict[str, Tensor]
# Places among a token's fields: the features, then the label, then the kind.
_FEATURES, _LABEL, _KIND = slice(-2), -2, -1


def evaluate(model: Transformer, batch: Lists, mode: str = "teacher") -> pd.DataFrame:
    """Score each row's answer. docs/concepts.md defines the modes and the columns.

    Args:
        model: The model, with whatever hooks and interventions are on.
        batch: The rows to score, or one or more texts such as "copy: red circle solid, ...". A text
            that names no task goes under each.
        mode: "teacher" feeds the true answer. "rollout" feeds the model's own items, but tells it
            the length. Under "free" the model must also emit the task token and EOS.

    Returns:
        A line per row: its `sequence`, `task` and `length`, its scores, and the `mode`,
        `intervention`, `model` and `sample` that it measured. For a model without labels,
        `label_accuracy` is NaN, and no other score counts the label. Under a task that selects,
        `exact` also needs the model to stop at the right step, in every mode. An empty answer has
        only that and the scores of EOS: the others are NA.

    Raises:
        InputError: For an unknown mode, a batch of another suite, or logits that hold NaN.
    """
    batch = as_batch(model, batch)
    return row_table(model, batch, mode, decode_answers(model, batch, mode))


def evaluate_tokens(model: Transformer, batch: Lists, mode: str = "teacher") -> pd.DataFrame:
    """Score each answer item, and say what was wanted and what was predicted.

    Args:
        model: The model, with whatever hooks and interventions are on.
        batch: The rows to score, or texts.
        mode: As in `evaluate`.

    Returns:
        A line per answer item: its `row`, its `step` in the answer from 0, and `evaluate`'s scores
        for items. Each feature has a `wanted_` and a `predicted_` column, with integers as in
        `batch.meta`, and so has the label if the model has labels. Under "free", a prediction is NA
        where the model gave no item.

    Raises:
        InputError: For an unknown mode, a batch of another suite, or logits that hold NaN.

    Examples:
        >>> import interp
        >>> model = interp.constructed_model()
        >>> batch = model.suite.parse("red circle solid 3, blue star dotted 8", task="reverse")
        >>> evaluate_tokens(model, batch)[["step", "wanted_label", "predicted_label"]]
           step  wanted_label  predicted_label
        0     0             8                8
        1     1             3                3
    """
    batch = as_batch(model, batch)
    return token_table(model, batch, mode, decode_answers(model, batch, mode))


def item_fields(model: Transformer) -> list[str]:
    """What the model must get right in an answer item. They come first among a token's fields."""
    features = model.suite.feature_names
    return [*features, "label"] if model.architecture.has_labels else features


def row_table(
    model: Transformer, batch: Batch, mode: str, decoded: Iterable[Answers]
) -> pd.DataFrame:
    columns: dict[str, np.ndarray] = {}
    selects = torch.tensor([task.selects for task in model.suite.tasks])[batch.task.tolist()]
    for answers in decoded:
        for name, scores in _row_scores(model, answers, mode, selects[answers.rows]).items():
            if name not in columns:
                columns[name] = np.empty(len(batch), scores.numpy().dtype)
            columns[name][answers.rows] = scores.numpy()
    table = batch.rows.assign(**columns)
    if model.suite.selects:
        for name in ("items_exact", "items_95"):
            table[name] = table[name].astype("boolean").mask(table["item_accuracy"].isna())
    return with_provenance(table, model, batch, mode)


def token_table(
    model: Transformer, batch: Batch, mode: str, decoded: Iterable[Answers]
) -> pd.DataFrame:
    vocab, parts = model.suite.vocab, []
    for answers in decoded:
        is_item = answers.targets >= vocab.first_item
        values = _values(model, answers, mode)
        columns = _item_scores(model, answers, mode) | values
        columns["row"] = torch.tensor(answers.rows)[answers.owner]
        parts.append(pd.DataFrame({name: columns[name][is_item].numpy() for name in columns}))
    table = pd.concat(parts).sort_values("row", kind="stable").set_index("row")
    table.insert(0, "step", table.groupby("row").cumcount())
    table = with_provenance(batch.rows.join(table, how="inner").reset_index(), model, batch, mode)
    for name in values:  # they go last
        column = table.pop(name).to_numpy()
        table[name] = pd.arrays.IntegerArray(column, column == NA)
    return table


def _fields_right(vocab: Vocabulary, answers: Answers) -> Bool[Tensor, "token field"]:
    emitted = ~answers.logits[:, :1].isnan()
    return emitted & (vocab.best_values(answers.logits) == vocab.decode(answers.targets))


def _values(model: Transformer, answers: Answers, mode: str) -> Columns:
    """Each token's wanted and predicted value in each field of an item."""
    vocab = model.suite.vocab
    wanted, predicted = vocab.decode(answers.targets), vocab.best_values(answers.logits)
    if mode == "free":
        has_stopped = answers.logits[:, 0].isnan()
        predicted[has_stopped | (predicted[:, _KIND] != vocab.item_kind)] = NA
    return {
        f"{side}_{field}": values[:, index]
        for side, values in {"wanted": wanted, "predicted": predicted}.items()
        for index, field in enumerate(item_fields(model))
    }


def _item_scores(model: Transformer, answers: Answers, mode: str) -> Columns:
    """Scores per token. They mean something only where the target is an item."""
    vocab = model.suite.vocab
    right = _fields_right(vocab, answers)
    if mode == "free":
        right = right & right[:, _KIND, None]
    right = right.double()
    if not model.architecture.has_labels:
        right[:, _LABEL] = torch.nan
    scores = {"item_accuracy": right[:, _FEATURES].mean(1), "label_accuracy": right[:, _LABEL]}
    scores |= {f"{feature.name}_accuracy": right[:, i] for i, feature in enumerate(vocab.features)}
    if mode == "teacher":
        log_probs = vocab.log_probs(answers.logits, answers.targets)
        scores["log_prob"] = log_probs[:, : len(item_fields(model))].sum(1).double()
    return scores


def _row_scores(
    model: Transformer, answers: Answers, mode: str, selects: Bool[Tensor, " row"]
) -> Columns:
    vocab = model.suite.vocab
    is_item = answers.targets >= vocab.first_item
    is_eos = answers.targets == vocab.eos

    def total(values: Tensor) -> Tensor:
        return torch.bincount(answers.owner, values.double(), len(answers.rows))

    items = _item_scores(model, answers, mode)
    means = {name: total(items[name].where(is_item, 0)) / total(is_item) for name in items}
    kind_right = _fields_right(vocab, answers)[:, _KIND]
    items_exact = total(is_item & (items["item_accuracy"] < 1)) == 0
    exact = items_exact & (total(is_item & (items["label_accuracy"] < 1)) == 0)
    # Where a task selects, the answer's length is a part of it.
    exact &= ~selects | (total((is_item | is_eos) & ~kind_right) == 0)
    if mode == "free":
        exact &= total(~kind_right) == 0
    # The paper's decoder knows that the last step is no item, so "item" cannot win there.
    special = vocab.split(answers.logits[is_eos])["kind"][:, : vocab.item_kind]
    paper_eos = (special.argmax(1) == vocab.eos_kind) & ~special[:, 0].isnan()
    return {
        "item_accuracy": means.pop("item_accuracy"),
        "label_accuracy": means.pop("label_accuracy"),
        "exact": exact,
        "items_exact": items_exact,
        "items_95": total(items["item_accuracy"] * is_item) >= 0.95 * total(is_item) - 1e-9,
        "eos_accuracy": kind_right[is_eos],
        # Without task tokens, EOS has no rival there.
        **({"eos_accuracy_paper": paper_eos} if vocab.item_kind > 1 else {}),
        **means,
    }
