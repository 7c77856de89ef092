"""The finished runs under a folder, as tables and as models."""

import io
import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from interp.errors import InputError, unknown
from interp.files import PathLike, as_path, from_csv
from interp.model import Transformer, load, run_settings
from interp.model.storage import (
    CURVES,
    RECORD,
    SCORES,
    SHIPPED_RUNS,
    WEIGHTS,
    Record,
    read_record,
    read_table,
    training_changes,
)

RUN_KEYS = ["name", "recipe", "seed"]
Key = tuple[str, str, int]
_TABLE_KEYS = {CURVES: ["step", "lengths", "task"], SCORES: ["lengths", "mode", "task", "by", "at"]}


class Runs:
    """The finished runs under a folder.

    Every table starts with `name`, `recipe` and `seed`, and ends with a column for each of the
    `settings` that vary. Runs of one name and recipe differ in their seeds alone, so group by both
    before you average. A sweep's grid gives each of its points a name of its own.

    Args:
        folder: A sweep's folder, or any that holds runs. By default, those that ship with sortlens.

    Attributes:
        records: Each run's run.json, by (name, recipe, seed).
        folders: Each run's folder, by the same keys.
        unfinished: The folders of paused runs, which are in no table.

    Raises:
        InputError: If no run has finished, or two of one name and recipe share a seed or differ in
            anything else: a setting, their hooks, their frozen weights, or where they started.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder = SHIPPED_RUNS if folder is None else as_path(folder)
        self.records: dict[Key, Record] = {}
        self.folders: dict[Key, Path] = {}
        self.unfinished: list[Path] = []
        self._settings: dict[Key, dict[str, Any]] = {}
        for path in _run_folders(self.folder):
            record = read_record(path)
            if "metrics" in record:
                self._add(path, record)
            elif "training" in record:
                self.unfinished.append(path)
        if not self.records:
            raise InputError(f"{self.folder} holds no finished run. Make some: sortlens sweep.")

    def __repr__(self) -> str:
        return f"Runs({len(self.records)} finished, {len(self.unfinished)} unfinished)"

    @cached_property
    def settings(self) -> pd.DataFrame:
        """A line per run, and a column for each setting that varies, named by its key.

        A recipe's keys count only where they vary under one recipe's name, and three of them are
        `recipe_steps`, `recipe_lengths` and `recipe_precision`. Lists are text, as in "1, 4", and
        what is unset is "none". `trained_under` names hooks and frozen weights.
        """
        of_recipes = {
            name
            for record in self.records.values()
            for name in run_settings.recipe_settings(record)
        }
        settings = {key: self._settings[key] for key in self.records}
        return run_settings.varying(settings, of_recipes).rename_axis(RUN_KEYS).reset_index()

    @cached_property
    def table(self) -> pd.DataFrame:
        """A line per run: its `steps`, `seconds`, `precision`, and whether it `has_weights`."""
        table = pd.DataFrame(
            {
                **dict(zip(RUN_KEYS, key, strict=True)),
                "steps": record["training"]["recipe"]["steps"],
                "seconds": record["seconds"],
                "precision": record["conditions"]["precision"],
                "has_weights": (self.folders[key] / WEIGHTS).exists(),
            }
            for key, record in self.records.items()
        )
        return self._with_settings(table)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """Test scores by `lengths` ("training", "longer" or "held_out"), `mode` and `task`.

        The task "all" is the mean of the others. A model without labels has NaN for them.
        """
        table = pd.DataFrame(
            dict(zip(RUN_KEYS, key, strict=True), lengths=split, mode=mode, task=task) | scores
            for key, record in self.records.items()
            for split, modes in record["metrics"].items()
            for mode, tasks in modes.items()
            if mode != "lengths"
            for task, scores in tasks.items()
        )
        scores = table.columns.drop([*RUN_KEYS, "lengths", "mode", "task"])
        return self._with_settings(table.astype(dict.fromkeys(scores, float)))

    @cached_property
    def curves(self) -> pd.DataFrame:
        """Validation accuracy by training `step`."""
        return self._read(CURVES)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Test scores `at` each value of `by`: a sequence's "length", or a "step" of the answer."""
        return self._read(SCORES)

    def without(self, recipe: str) -> Self:
        """These runs, apart from those of one recipe.

        Args:
            recipe: The name of the recipe to leave out.

        Returns:
            The rest, whose tables have columns for the settings that vary among them.

        Raises:
            InputError: If no run would be left.
        """
        rest = object.__new__(type(self))
        rest.folder, rest.unfinished, rest._settings = self.folder, self.unfinished, self._settings
        rest.records = {key: record for key, record in self.records.items() if key[1] != recipe}
        rest.folders = {key: self.folders[key] for key in rest.records}
        if not rest.records:
            raise InputError(f"Every run in {self.folder} has the recipe {recipe!r}. Add others.")
        return rest

    def models(self, names: str | Iterable[str]) -> dict[Key, Transformer]:
        """Load the models of some names.

        Args:
            names: Whole names, as in the column `name`. Those of a grid include their values.

        Returns:
            The models whose weights were kept, by (name, recipe, seed). A name that no run has
            gives a warning.
        """
        wanted = [names] if isinstance(names, str) else list(names)
        known = list(dict.fromkeys(key[0] for key in self.records))
        for name in wanted:
            if name not in known:
                warnings.warn(str(unknown("run name", name, known)), stacklevel=2)
        return {
            key: load(self.folders[key])
            for name in wanted
            for key in sorted(self.folders)
            if key[0] == name and (self.folders[key] / WEIGHTS).exists()
        }

    def _add(self, path: Path, record: Record) -> None:
        training = record["training"]
        key = (training["name"], training["recipe"]["name"], training["seed"])
        settings = run_settings.model_settings(record) | run_settings.recipe_settings(record)
        sibling = next((other for other in self.records if other[:2] == key[:2]), None)
        if sibling is not None:
            self._check_same_setting(sibling, path, record, settings)
        if key in self.records:
            raise InputError(
                f"{self.folders[key]} and {path} share a name and a recipe, but are not two seeds "
                f"of one configuration: both have seed {key[2]}. Move one to another folder."
            )
        self.records[key], self.folders[key], self._settings[key] = record, path, settings

    def _check_same_setting(
        self, other: Key, path: Path, record: Record, settings: dict[str, Any]
    ) -> None:
        known, first = self._settings[other], self.folders[other]
        differing = [
            name
            for name in known | settings
            if run_settings.identity(known.get(name)) != run_settings.identity(settings.get(name))
        ]
        starts = {run_settings.as_cell(side["start_from"]) for side in (known, settings)}
        if differing == ["start_from"] and starts == {run_settings.OWN_WEIGHTS}:
            warnings.warn(
                f"The runs named {other[0]!r} began from different weights of your own. Pool them "
                "only if those are draws of one initialisation: start_from tells them apart.",
                stacklevel=2,
            )
            return
        remedy = "Move one to another folder, or train it under another name."
        if {"start_from", "trained_under"} & set(differing):
            changes = [
                training_changes(side) or "no changes" for side in (self.records[other], record)
            ]
            raise InputError(
                f"{first} was trained with {changes[0]}, and {path} with {changes[1]}. They share "
                f"a name and a recipe, but differ in {', '.join(differing)}, so they cannot be "
                f"pooled. {remedy}"
            )
        if differing:
            raise InputError(
                f"{first} and {path} share a name and a recipe, but are not two seeds of one "
                f"configuration: they differ in {', '.join(differing)}. {remedy}"
            )

    def _with_settings(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.join(self.settings.set_index(RUN_KEYS), on=RUN_KEYS)

    def _read(self, file: str) -> pd.DataFrame:
        tables = {
            key: _parse_table(folder / file, read_table(folder, file, self.records[key]))
            for key, folder in self.folders.items()
        }
        table = pd.concat(tables, names=RUN_KEYS).reset_index(RUN_KEYS).reset_index(drop=True)
        return self._with_settings(table.assign(task=table["task"].map(from_csv)))


def _run_folders(folder: Path) -> list[Path]:
    """Those that hold a record. One inside another is a snapshot, and is left out."""
    with_records = {path.parent for path in folder.rglob(RECORD)}
    return sorted(path for path in with_records if with_records.isdisjoint(path.parents))


def _parse_table(path: Path, content: bytes) -> pd.DataFrame:
    """Format 1 has no checksums of its tables, so one may have been through a spreadsheet."""
    numbers = dict.fromkeys(["item_accuracy", "label_accuracy"], float)
    remedy = "Copy the folder again, and edit only a copy of the table."
    options = {"dtype": numbers | {"task": str}, "keep_default_na": False, "na_values": [""]}
    try:
        table = pd.read_csv(io.BytesIO(content), **options)
    except ValueError as error:
        raise InputError(f"{path} is damaged ({str(error).strip()}). {remedy}") from None
    for column in [*_TABLE_KEYS[path.name], *numbers]:
        if column not in table:
            raise InputError(f"{path} has no column {column!r} between commas. {remedy}")
    return table
