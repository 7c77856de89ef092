"""Everything that decides a run's weights: from a preset, a TOML file or a run folder."""

import json
import re
import tomllib
import warnings
from pathlib import Path
from typing import Any, ClassVar, Never, Self, TypeGuard

from pydantic import Field, ValidationInfo, field_validator, model_validator

from interp import Architecture, Suite, limits
from interp.errors import InputError, check_choice
from interp.files import PathLike, as_path, read_bytes
from interp.model.storage import RECORD, Record
from interp.settings import AMBIGUOUS_NUMBER, Count, Settings, Whole
from training.presets import PRESETS
from training.recipes import Recipe, named_recipe
from training.start import Start, StartSource, check_fits, with_inherited


class Config(Settings):
    """Everything that decides a run's weights and scores.

    Attributes:
        name: Names the run. `interp.Runs` takes runs of one name and recipe for seeds of one thing.
        suite: A `Suite`, or a dict of its fields.
        architecture: An `Architecture`, or a dict of its fields.
        recipe: A name, a `Recipe`, or a dict of changes to the recipe that its "name" gives.
        seed: Draws the weights and the batches.
        longer_lengths: The lengths that test generalisation.
        test_rows: The rows of the teacher-forced test sample, for each split.
        decoded_rows: The same for rollout and free decoding.
        start_from: A shipped model's name, a run folder or a model to fine-tune. It is read at
            once. What is not given of the suite and the architecture is taken from it.

    Raises:
        InputError: For an unknown key, a value out of range, or parts that do not fit together.

    Examples:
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
    start_from: Start | None = None

    _STORED_ONLY_IF_USED: ClassVar[tuple[str, ...]] = ("start_from",)

    def __init__(self, /, *unnamed: Never, **fields: Any) -> None:
        _check_places(fields)
        if not isinstance(fields.get("start_from"), Start | dict | None):
            start = Start.of(fields["start_from"])
            assert start.model is not None
            fields = with_inherited(fields, start.model) | {"start_from": start}
        super().__init__(*unnamed, **fields)

    def replace(self, /, **changes: Any) -> Self:
        """Make a checked copy with some fields changed.

        Args:
            **changes: The new values, by field. A recipe may be a name or a dict of changes.

        Returns:
            The copy.
        """
        # A part that was never given stays so, for a later start_from to fill in.
        unset = {"suite", "architecture"} - self.model_fields_set
        return type(self)(**{key: value for key, value in self if key not in unset} | changes)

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
                remedy = " A start_from does not pass on its recipe." if self.start_from else ""
                raise InputError(f"{place}: {error}{remedy}") from None
        self._check_sizes()
        if self.longer_lengths and self.longer_lengths[0] <= self.recipe.lengths[1]:
            raise InputError(
                f"longer_lengths must start above the training lengths, {self.recipe.lengths}."
            )
        self.architecture.fit(self.suite)
        if self.suite.labels == "none" and self.architecture.has_labels:
            raise InputError("A suite without labels needs the encoding 'none', 'rope' or 'alibi'.")
        if self.suite.labels == "index" and self.architecture.encoding == "label":
            raise InputError("Labels by index need the 'learnable' or 'sinusoidal' encoding.")
        if self.start_from and self.recipe.objective == "authors":
            raise InputError(
                "The authors' objective draws its own embeddings, so it cannot start from a "
                "trained model. Drop start_from, or use the recipe 'paper'."
            )
        if self.start_from and self.start_from.model:
            check_fits(self.start_from.model, *self.built)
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
        items = (recipe.dataset_size or 0) * n_datasets * longest
        limits.check_size("The dataset's items", items, limits.STORED_VALUES, "Lower dataset_size.")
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
        return self.folder_name("")

    def folder_name(self, label: str) -> str:
        """For the library: with a grid's label, which is kept as it is, after the name."""
        if label:
            return f"{_slug(self.name)}{label}{_slug(f'-{self.recipe.name}-{self.seed}')}"
        return _slug(f"{self.name}-{self.recipe.name}-{self.seed}")

    @property
    def splits(self) -> dict[str, tuple[int, int]]:
        """The "training" lengths, and the "longer" ones if the suite has room for any."""
        longest = self.recipe.lengths[1]
        longer = self.longer_lengths or (longest + 1, min(2 * longest, self.suite.max_length))
        has_longer = self.longer_lengths or longer[0] <= longer[1]
        return {"training": self.recipe.lengths} | ({"longer": longer} if has_longer else {})


# What holds the keys of each table of a file. The top has no name.
TABLES: dict[str, type[Settings]] = {
    "": Config,
    "recipe": Recipe,
    "suite": Suite,
    "architecture": Architecture,
}
# A preset's name, a TOML file, or the configuration itself.
Source = str | Path | Config


def is_file_name(source: object) -> TypeGuard[str | Path]:
    return isinstance(source, Path) or (isinstance(source, str) and source.endswith(".toml"))


def _slug(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text)


def _check_places(fields: dict[str, Any]) -> None:
    """A key of another table is a likelier mistake than a misspelling of one of this table's."""
    homes = {key: table for table, kind in reversed(TABLES.items()) for key in kind.model_fields}
    for table, kind in TABLES.items():
        given = fields.get(table) if table else fields
        for key in given if isinstance(given, dict) else ():
            if key in homes and key not in kind.model_fields:
                place = f"under {homes[key]!r}" if homes[key] else "at the top, above every table"
                raise InputError(f"The key {key!r} belongs {place}. Move it there.")


def preset(name: str) -> Config:
    """A configuration by name.

    Args:
        name: One of `PRESETS`, such as a row of the paper's Table S2 or S3.

    Returns:
        The configuration, with seed 0.

    Raises:
        InputError: If there is no such preset.
    """
    return Config(name=name, **_whole_preset(name))


def _whole_preset(name: str) -> dict[str, Any]:
    """With its suite and architecture given even where they are the defaults."""
    check_choice("preset", name, PRESETS)
    return {"suite": {}, "architecture": {}} | PRESETS[name]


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
            text = content.decode(json.detect_encoding(content))
            self._fields = tomllib.loads(text, parse_float=_float_unless_ambiguous)
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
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
            config = _changed_preset(fields) if "preset" in fields else Config(**fields)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        is_switched_off = fields.get("architecture", {}).get("length_scaling") is False
        if is_switched_off and config.recipe.length_scaling:
            warnings.warn(
                f"{self.path}: the recipe {config.recipe.name!r} turns length_scaling on. To train "
                "without it, set length_scaling = false under [recipe].",
                stacklevel=2,
            )
        return config


def _changed_preset(changes: dict[str, Any]) -> Config:
    fields = dict(changes)
    for key, base in _whole_preset(fields.pop("preset")).items():
        given = fields.setdefault(key, base)
        if isinstance(base, dict) and isinstance(given, dict):
            fields[key] = base | given
    # A preset settles the whole model, so the start comes last and fills in nothing.
    start = fields.pop("start_from", None)
    return Config(**fields) if start is None else Config(**fields).replace(start_from=start)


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
