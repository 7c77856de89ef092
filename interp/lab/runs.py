"""The finished runs under a folder, as tables and as models."""

import io
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd

from interp.errors import InputError
from interp.files import PathLike, as_path, from_csv
from interp.model import Transformer, load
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
_TABLE_KEYS = {CURVES: ["step", "lengths", "task"], SCORES: ["lengths", "mode", "task", "by", "at"]}


class Runs:
    """A sweep's folder, or by default the runs that ship with sortlens.

    Every table starts with `name`, `recipe` and `seed`. Runs with one name and recipe may be
    pooled, so they must differ in their seeds alone: not in their hooks or frozen weights either.
    Paused runs are in no table: `unfinished` lists their folders.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder = SHIPPED_RUNS if folder is None else as_path(folder)
        self.records: dict[tuple[str, str, int], Record] = {}
        self.folders: dict[tuple[str, str, int], Path] = {}
        self.unfinished: list[Path] = []
        found = sorted(path.parent for path in self.folder.rglob(RECORD))
        for path in (path for path in found if not set(path.parents) & set(found)):  # no snapshots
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
    def table(self) -> pd.DataFrame:
        """A line per run."""
        return pd.DataFrame(
            dict(zip(RUN_KEYS, key, strict=True))
            | {"steps": record["training"]["recipe"]["steps"], "seconds": record["seconds"]}
            | {"precision": record["conditions"]["precision"]}
            | {"has_weights": (self.folders[key] / WEIGHTS).exists()}
            for key, record in self.records.items()
        )

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """Test scores by `lengths` ("training" or "longer"), `mode` and `task` (or "all")."""
        return pd.DataFrame(
            dict(zip(RUN_KEYS, key, strict=True), lengths=split, mode=mode, task=task) | scores
            for key, record in self.records.items()
            for split, modes in record["metrics"].items()
            for mode, tasks in modes.items()
            if mode != "lengths"
            for task, scores in tasks.items()
        )

    @cached_property
    def curves(self) -> pd.DataFrame:
        """Validation accuracy by training `step`."""
        return self._read(CURVES)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Test scores `at` each value of `by`: a sequence's "length", or a "step" of the answer."""
        return self._read(SCORES)

    def without(self, recipe: str) -> Self:
        """These runs, apart from those of one recipe."""
        rest = object.__new__(type(self))
        rest.folder, rest.unfinished = self.folder, self.unfinished
        rest.records = {key: each for key, each in self.records.items() if key[1] != recipe}
        rest.folders = {key: self.folders[key] for key in rest.records}
        if not rest.records:
            raise InputError(f"Every run in {self.folder} has the recipe {recipe!r}. Add others.")
        return rest

    def models(self, names: str | Iterable[str]) -> dict[tuple[str, str, int], Transformer]:
        """The models of these names whose weights were kept, by (name, recipe, seed)."""
        wanted = [names] if isinstance(names, str) else list(names)
        return {
            key: load(self.folders[key])
            for name in wanted
            for key in sorted(self.folders)
            if key[0] == name and (self.folders[key] / WEIGHTS).exists()
        }

    def _add(self, path: Path, record: Record) -> None:
        training = record["training"]
        key = (training["name"], training["recipe"]["name"], training["seed"])
        for other in (other for other in self.records if other[:2] == key[:2]):
            changes = [training_changes(self.records[other]), training_changes(record)]
            if changes[0] != changes[1]:
                raise InputError(
                    f"{self.folders[other]} was trained with {changes[0] or 'no changes'}, and "
                    f"{path} with {changes[1] or 'no changes'}. They share a name and a recipe, "
                    "but cannot be pooled. Move one to another folder."
                )
            if other == key or _setting(self.records[other]) != _setting(record):
                raise InputError(
                    f"{self.folders[other]} and {path} share a name and a recipe, but are not "
                    f"two seeds of one configuration: their seeds are {other[2]} and {key[2]}. "
                    "Move one to another folder."
                )
        self.records[key], self.folders[key] = record, path

    def _read(self, file: str) -> pd.DataFrame:
        tables = {
            key: _parse_table(folder / file, read_table(folder, file, self.records[key]))
            for key, folder in self.folders.items()
        }
        table = pd.concat(tables, names=RUN_KEYS).reset_index(RUN_KEYS).reset_index(drop=True)
        return table.assign(task=table["task"].map(from_csv))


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


def _setting(record: Record) -> list[object]:
    model = [record.get(key) for key in ("suite", "rules", "architecture")]
    return [*model, record["training"] | {"seed": None}]
