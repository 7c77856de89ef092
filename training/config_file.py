"""A configuration as a TOML file."""

import os
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeGuard

from interp.errors import InputError
from interp.files import PathLike, as_path, read_bytes
from interp.runs.old_formats import upgraded_config_file
from training.config import Config, preset_fields
from training.presets import PRESETS
from training.start import StartSource


def is_file_name(source: object) -> TypeGuard[str | Path]:
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    return source.lower().endswith(".toml") or (source not in PRESETS and as_path(source).is_file())


def read_config(path: PathLike) -> Config:
    """Read a configuration from a file.

    Args:
        path: A TOML file. Its keys are `Config`'s, and `preset` names a configuration to change.

    Returns:
        The configuration, by default named after the file.

    Raises:
        InputError: For a mistake in the file, or if it has a grid, which is for `sweep`.
    """
    return ConfigFile(path).single()


class ConfigFile:
    """A TOML file: one configuration, and perhaps a `grid` of changes to it."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        content = read_bytes(self.path)
        try:
            text = content.decode("utf-8-sig")
            self._fields = upgraded_config_file(tomllib.loads(text, parse_float=Decimal))
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from None
        except (tomllib.TOMLDecodeError, InputError) as error:
            raise InputError(f"{self.path}: {error}") from None
        if not self._fields:
            raise InputError(
                f'{self.path}: It sets nothing. Start with a line such as: preset = "six-task"'
            )
        self.grid = self._fields.pop("grid", {})

    def single(self, start_from: StartSource | None = None) -> Config:
        if self.grid:
            raise InputError(
                f"{self.path} has a grid, so it stands for several runs. Pass it to a sweep."
            )
        return self.base(start_from)

    def base(self, start_from: StartSource | None = None) -> Config:
        """The configuration apart from its grid. `start_from` replaces the file's own."""
        fields: dict[str, Any] = {"name": self.path.stem} | self._fields
        if start_from is not None:
            fields["start_from"] = start_from
        try:
            if "preset" in fields:
                fields = preset_fields(fields.pop("preset"), fields)
            return Config(**fields)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
