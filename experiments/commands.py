"""The tables that the command line prints."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import pandas as pd
from torch import Tensor

import interp
import training
from experiments.options import parse_range
from interp.errors import InputError, check_choice, check_choices
from interp.evaluation.answers import MODES
from interp.runs.folders import find_run
from interp.runs.records import read_record
from interp.tasks import PAD
from interp.tasks.sequences import length_range
from training.config import splits_after, stored_config
from training.measures import HELD_OUT_SCORES, row_scores
from training.start import check_unseen


def evaluate(
    name: str,
    modes: Sequence[str],
    length: str | None,
    sequences: int,
    tasks: Sequence[str] | None,
    by: str,
    seed: int,
    device: str,
    split: str = "seen",
) -> pd.DataFrame:
    """Means by `by`. By task, the task "all" comes first."""
    check_choice("grouping", by, ["task", "length", "step"])
    model = interp.load(name, device)
    if split == "held_out":
        check_unseen(model.suite, model.history)
    lengths = parse_range("--length", length) if length else _scored_lengths(name, model, split)
    low, high = length_range(model.suite, lengths)
    batch = model.suite.sample(
        sequences, (low, high), seed=seed, task=tasks, even_lengths=True, split=split
    )

    score, metrics = interp.evaluate_tokens, ["item_accuracy", "label_accuracy"]
    if by != "step":
        score = partial(row_scores, split=split)
        metrics += ["exact", "items_95", "eos_accuracy"]
        metrics += HELD_OUT_SCORES if split == "held_out" else []
    scores = pd.concat(score(model, batch, mode) for mode in check_choices("mode", modes, MODES))
    if by == "task":
        scores = pd.concat([scores.assign(task="all"), scores])
    summary = interp.summarize(scores, ["mode", by], metrics, seed=seed)
    return summary.drop(columns="intervention").assign(lengths=f"{low}-{high}")


def empty_answers(summary: pd.DataFrame) -> str:
    """A line that says how many rows `evaluate`'s accuracies leave out, if they do."""
    lines = summary[summary["metric"] == "item_accuracy"]
    if "task" in lines:
        lines = lines[lines["task"] == "all"]
    count = lines.groupby("mode")["left_out"].sum().max() if "left_out" in lines else 0
    return f"\nEmpty answers, which count only in exact and eos_accuracy: {count}" if count else ""


def predict(model: interp.Transformer, batch: interp.Batch) -> pd.DataFrame:
    """A line per answer token under free decoding: the `model`'s, the `true` one, and `right`."""
    suite = model.suite
    prompt_size = suite.vocab.prompt_size(batch.lengths[0])

    def answer(row: Tensor) -> list[str]:
        return suite.vocab.token_names(row[row != PAD][prompt_size:])

    lines = []
    rows = zip(batch.rows["task"], model.generate(batch), batch.tokens, strict=True)
    for task, generated_row, true_row in rows:
        for given, true in itertools.zip_longest(answer(generated_row), answer(true_row)):
            lines.append({"task": task, "model": given, "true": true, "right": given == true})
    return pd.DataFrame(lines)


def ablating(model: interp.Transformer, parts: Sequence[str] | None) -> AbstractContextManager:
    return interp.ablate(model, parts) if parts else nullcontext()


def recorded_scores(metrics: dict[str, Any]) -> pd.DataFrame:
    """A record's means over all tasks: a line per split and mode, with the scores that apply."""
    lines = []
    for split, scores in metrics.items():
        low, high = scores["lengths"]
        lengths = f"{low}-{high} held out" if split == "held_out" else f"{low}-{high}"
        modes = [key for key in scores if key != "lengths"]
        lines += [{"lengths": lengths, "mode": mode, **scores[mode]["all"]} for mode in modes]
    return pd.DataFrame(lines).dropna(axis=1, how="all")


def presets() -> pd.DataFrame:
    configs = map(training.preset, training.PRESETS)
    return pd.DataFrame(
        {"name": config.name, "tasks": ", ".join(config.suite.task_names)}
        | config.architecture.model_dump(mode="json", include={"heads", "d_model", "encoding"})
        for config in configs
    )


def _scored_lengths(name: str, model: interp.Transformer, split: str) -> tuple[int, int]:
    record = read_record(find_run(name))
    if "training" not in record:
        raise InputError(f"{name} does not say what lengths it was trained on. Pass --length.")
    splits = splits_after(stored_config(record), model.history)
    return splits["training"] if split == "held_out" else splits.get("longer", splits["training"])
