"""Everything that decides a run's weights: from a preset, a TOML file or a run folder."""

import json
import re
import tomllib
import warnings
from pathlib import Path
from typing import Any, Never, Self, TypeGuard

from pydantic import Field, ValidationInfo, field_validator, model_validator

from interp import Architecture, Suite, limits
from interp.errors import InputError, check_choice
from interp.files import PathLike, as_path, read_bytes
from interp.model.storage import RECORD, Record
from interp.settings import AMBIGUOUS_NUMBER, Count, Settings, Whole
from training.presets import PRESETS
from training.recipes import Recipe, named_recipe


class Config(Settings):
    """`recipe` is a name, a `Recipe`, or a dict of changes to the recipe that its "name" gives.

    >>> Config(recipe={"name": "paper", "steps": 10}).recipe.learning_rate
    0.0005
    """

    name: str = "custom"
    suite: Suite = Suite()
    architecture: Architecture = Architecture()
    recipe: Recipe = Field(default="fast", validate_default=True)
    seed: Whole = 0
    # By default, from just above the training lengths to twice the longest of them.
    longer_lengths: tuple[Count, Count] | None = None
    # For each of the training and the longer lengths. Rollout and free decoding cost more.
    test_rows: Count = Field(default=6_000, le=1_000_000)
    decoded_rows: Count = Field(default=1_200, le=1_000_000)

    def __init__(self, /, *unnamed: Never, **fields: Any) -> None:
        _check_places(fields)
        super().__init__(*unnamed, **fields)

    @field_validator("recipe", mode="before")
    @classmethod
    def _look_up_recipe(cls, recipe: Any, info: ValidationInfo) -> Any:
        changes = {"name": recipe} if isinstance(recipe, str) else recipe
        if not isinstance(changes, dict) or "suite" not in info.data:
            return recipe
        return named_recipe(changes.get("name", "fast"), info.data["suite"]).replace(**changes)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, lengths in self.splits.items():
            try:
                self.suite.length_range(lengths)
            except InputError as error:
                place = {"training": "recipe.lengths", "longer": "longer_lengths"}[key]
                raise InputError(f"{place}: {error}") from None
        self._check_sizes()
        if self.longer_lengths and self.longer_lengths[0] <= self.recipe.lengths[1]:
            raise InputError(
                f"longer_lengths must start above the training lengths, {self.recipe.lengths}."
            )
        if self.suite.labels == "shuffled" and self.built[0].labels != "shuffled":
            raise InputError(
                f"The encoding {self.architecture.encoding!r} labels items by position, so its "
                "labels cannot be shuffled. Use encoding='label', or drop labels='shuffled'."
            )
        if self.suite.labels == "index" and self.architecture.encoding == "label":
            raise InputError("Labels by index need the 'learnable' or 'sinusoidal' encoding.")
        return self

    def _check_sizes(self) -> None:
        """Refuse now what would run out of memory after the run has begun."""
        suite, recipe = self.suite, self.recipe
        self.architecture.check_size(suite)
        longest = max(high for _, high in self.splits.values())
        for key, rows, size in [
            ("test_rows", self.test_rows, suite.row_size(longest)),
            ("decoded_rows", self.decoded_rows, suite.row_size(longest)),
            ("validation_rows", recipe.validation_rows, suite.row_size(longest)),
            ("batch_size", recipe.batch_size, suite.row_size(recipe.lengths[1])),
        ]:
            tokens = (rows + len(suite.tasks)) * size  # rounded up to every task
            limits.check_size(f"The tokens of {key}", tokens, limits.BATCH_TOKENS, "Lower it.")
        n_datasets = len(set(suite.held_out_items.groups(suite.task_indices(None))))
        items, remedy = (recipe.dataset_size or 0) * n_datasets * longest, "Lower dataset_size."
        limits.check_size("The dataset's items", items, limits.STORED_VALUES, remedy)
        if recipe.crowded_fraction or suite.held_out:
            weights, remedy = recipe.batch_size * suite.vocab.n_items, "Lower batch_size."
            limits.check_size("A batch's weights of items", weights, limits.STORED_VALUES, remedy)

    @property
    def built(self) -> tuple[Suite, Architecture]:
        """The model's own: the encoding decides its labels, and the recipe may add scaling."""
        scaling = self.architecture.length_scaling or self.recipe.length_scaling
        return self.architecture.fit(self.suite), self.architecture.replace(length_scaling=scaling)

    @property
    def run_name(self) -> str:
        """The default name of its folder."""
        return re.sub(r"[^\w-]+", "-", f"{self.name}-{self.recipe.name}-{self.seed}")

    @property
    def splits(self) -> dict[str, tuple[int, int]]:
        """The "training" lengths, and the "longer" ones if the suite has room for any."""
        longest = self.recipe.lengths[1]
        longer = self.longer_lengths or (longest + 1, min(2 * longest, self.suite.max_length))
        has_longer = self.longer_lengths or longer[0] <= longer[1]
        return {"training": self.recipe.lengths} | ({"longer": longer} if has_longer else {})


# A preset's name, a TOML file, or the configuration itself.
Source = str | Path | Config


def is_file_name(source: object) -> TypeGuard[str | Path]:
    return isinstance(source, Path) or (isinstance(source, str) and source.endswith(".toml"))


def _check_places(fields: dict[str, Any]) -> None:
    """A key of another table is a likelier mistake than a misspelling of one of this table's."""
    kinds: dict[str, type[Settings]] = {
        "": Config,
        "recipe": Recipe,
        "suite": Suite,
        "architecture": Architecture,
    }
    homes = {key: table for table, kind in reversed(kinds.items()) for key in kind.model_fields}
    for table, kind in kinds.items():
        given = fields.get(table) if table else fields
        for key in given if isinstance(given, dict) else ():
            if key in homes and key not in kind.model_fields:
                place = f"under {homes[key]!r}" if homes[key] else "at the top, above every table"
                raise InputError(f"The key {key!r} belongs {place}. Move it there.")


def preset(name: str) -> Config:
    """A row of the paper's Table S2 or S3, "six-task-exact" or "six-task-long"."""
    check_choice("preset", name, PRESETS)
    return Config(name=name, **PRESETS[name])


def read_config(path: PathLike) -> Config:
    """A TOML file. Its keys are `Config`'s, and `preset` names a configuration to start from."""
    path = as_path(path)
    content = read_bytes(path)
    try:
        text = content.decode(json.detect_encoding(content))
        fields = tomllib.loads(text, parse_float=_float_unless_ambiguous)
        if not fields:
            raise InputError('It sets nothing. Start with a line such as: preset = "six-task"')
        if "preset" in fields:
            check_choice("preset", name := fields.pop("preset"), PRESETS)
            for key, base in PRESETS[name].items():
                own = fields.setdefault(key, base)
                if isinstance(base, dict) and isinstance(own, dict):
                    fields[key] = base | own
        config = Config(**{"name": path.stem} | fields)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, InputError) as error:
        raise InputError(f"{path}: {error}") from None
    is_switched_off = fields.get("architecture", {}).get("length_scaling") is False
    if is_switched_off and config.recipe.length_scaling:
        warnings.warn(
            f"{path}: the recipe {config.recipe.name!r} turns length_scaling on. To train without "
            "it, set length_scaling = false under [recipe].",
            stacklevel=2,
        )
    return config


def _float_unless_ambiguous(text: str) -> float | str:
    """8.000 stays text, which a field for fractions reads and one for whole numbers refuses."""
    return text if AMBIGUOUS_NUMBER.fullmatch(text) else float(text)


def stored_config(record: Record) -> Config:
    """What a run was started with, whatever its recipe's name means today."""
    try:
        training = record["training"]
        parts = {key: record[key] for key in ("suite", "architecture")}
        return Config(**training | parts | {"recipe": Recipe(**training["recipe"])})
    except (KeyError, TypeError):
        raise InputError(
            f"This {RECORD} holds no training configuration. Choose another folder."
        ) from None
