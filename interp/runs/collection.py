"""The finished runs under a folder, as tables and as models."""

import io
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from interp.errors import InputError, check_choices
from interp.files import PathLike, as_path, from_csv
from interp.model.transformer import Transformer
from interp.runs import run_settings
from interp.runs.folders import (
    CURVES,
    RECORD,
    SCORES,
    SHIPPED_RUNS,
    SNAPSHOTS,
    WEIGHTS,
    shipped_models,
)
from interp.runs.records import Record, read_record, read_table
from interp.runs.storage import load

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
            Each may, though, go on from its own seed of one configuration in the folder.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder = SHIPPED_RUNS if folder is None else as_path(folder)
        self.records: dict[Key, Record] = {}
        self.folders: dict[Key, Path] = {}
        self.unfinished: list[Path] = []
        self._settings: dict[Key, dict[str, Any]] = {}
        self._first_seeds: dict[tuple[str, str], Key] = {}
        found = {path: read_record(path) for path in _run_folders(self.folder, set())}
        self._by_weights = {r["weights_sha256"]: _key(r) for r in found.values() if "metrics" in r}
        for path, record in found.items():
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

    def models(
        self, names: str | Iterable[str], *, bare_weights: bool = False
    ) -> dict[Key, Transformer]:
        """Load the models of some names.

        Args:
            names: Whole names, as in the column `name`. Those of a grid include their values.
            bare_weights: As for `load`.

        Returns:
            The models whose weights were kept, by (name, recipe, seed).

        Raises:
            InputError: For a name that no run has, or none that kept its weights.
        """
        wanted = check_choices("run name", names, dict.fromkeys(key[0] for key in self.records))
        kept: dict[str, list[Key]] = {name: [] for name in wanted}
        for key in sorted(self.folders):
            if key[0] in kept and (self.folders[key] / WEIGHTS).exists():
                kept[key[0]].append(key)
        for name, of_name in kept.items():
            if not of_name:
                raise InputError(f"No run named {name!r} kept its weights. Train one that does.")
        keys = [key for of_name in kept.values() for key in of_name]
        return {key: load(self.folders[key], bare_weights=bare_weights) for key in keys}

    def _add(self, path: Path, record: Record) -> None:
        key = _key(record)
        settings = run_settings.model_settings(record) | run_settings.recipe_settings(record)
        sibling = self._first_seeds.setdefault(key[:2], key)
        if sibling in self.records:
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
            return  # untrained weights of the user's own are drawn anew for each seed
        if differing == ["start_from"] and self._are_second_stages(self.records[other], record):
            return
        if not differing:
            return
        problem = f"{first} and {path} share a name and a recipe"
        if {"start_from", "trained_under"} & set(differing):
            changes = [
                run_settings.training_changes(side) or "no changes"
                for side in (self.records[other], record)
            ]
            problem += f", and were trained with {changes[0]} and with {changes[1]}"
        raise InputError(
            f"{problem}. They are not two seeds of one configuration, and cannot be pooled: they "
            f"differ in {', '.join(differing)}. Move one, or train it under another name."
        )

    def _are_second_stages(self, *records: Record) -> bool:
        """Whether each goes on from its own seed of one configuration in this folder."""
        first_stages = set()
        for record in records:
            start = record["training"]["start_from"]
            key = start and self._by_weights.get(start["weights_sha256"])
            if not key or key[2] != record["training"]["seed"]:
                return False
            first_stages.add(key[:2])
        return len(first_stages) == 1

    def _with_settings(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.join(self.settings.set_index(RUN_KEYS), on=RUN_KEYS)

    def _read(self, file: str) -> pd.DataFrame:
        tables = {
            key: _parse_table(folder / file, read_table(folder, file, self.records[key]))
            for key, folder in self.folders.items()
        }
        table = pd.concat(tables, names=RUN_KEYS).reset_index(RUN_KEYS).reset_index(drop=True)
        return self._with_settings(table.assign(task=table["task"].map(from_csv)))


def _key(record: Record) -> Key:
    training = record["training"]
    return training["name"], training["recipe"]["name"], training["seed"]


def _run_folders(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Those that hold a record, but for snapshots. Links are followed, each folder once."""
    if folder.is_symlink() and not folder.exists() and not folder.name.startswith("."):
        raise InputError(f"{folder} is a link to nothing, so runs may be missing. Mend or drop it.")
    if not folder.is_dir() or folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    try:
        inside = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. It may hold runs.") from error
    if folder / RECORD in inside:
        yield folder
        inside = [path for path in inside if path.name != SNAPSHOTS]
    for path in inside:
        yield from _run_folders(path, visited)


def _parse_table(path: Path, content: bytes) -> pd.DataFrame:
    """A table that its record has no checksum of may have been through a spreadsheet."""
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


def list_models() -> pd.DataFrame:
    """List the shipped models.

    Returns:
        A line per name: its tasks, architecture, recipe, seed and run folder. The accuracies are
        teacher-forced, on lengths longer than in training.
    """
    rows: dict[str, dict[str, Any]] = {}
    for name, folder in shipped_models().items():
        if any(line["run"] == folder.name for line in rows.values()):
            continue
        record = read_record(folder)
        architecture, training = record["architecture"], record["training"]
        scores = record["metrics"].get("longer", {}).get("teacher", {}).get("all", {})
        rows[name] = {
            "tasks": ", ".join(task["name"] for task in record["suite"]["tasks"]),
            **{key: architecture[key] for key in ("heads", "d_model", "encoding")},
            "recipe": training["recipe"]["name"],
            "seed": training["seed"],
            **{key: scores.get(key) for key in ("item_accuracy", "label_accuracy", "exact")},
            "run": folder.name,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("name")
