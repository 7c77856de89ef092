"""Everything that decides a run's weights: given, or from a preset or a run folder."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, Never, Self, TypeVar

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from interp import Architecture, Batch, Suite, limits
from interp.errors import InputError, check_choice
from interp.model.history import History
from interp.runs.folders import RECORD
from interp.runs.records import Record
from interp.settings import Count, Settings, Whole, given_fields
from interp.tasks.batch import check_compatible
from interp.tasks.held_out import held_out_groups
from interp.tasks.sequences import length_range
from training.presets import PRESETS
from training.recipes import MADE_FOR_LENGTH_SCALING, Recipe, named_recipe
from training.start import Start, check_fits, check_unseen, with_inherited


class Config(Settings):
    """Everything that decides a run's weights and scores.

    Attributes:
        name: Names the run. `interp.Runs` takes runs of one name and recipe for seeds of one thing.
        suite: A `Suite`, or a dict of its fields.
        architecture: An `Architecture`, or a dict of its fields. Where it is silent on
            `length_scaling`, a new model gets that under the recipes "quick" and "exact".
        recipe: A name, a `Recipe`, or a dict of changes to the recipe that its "name" gives. That
            is "fast" by default, or "tune" with a `start_from`.
        seed: Draws the weights and the batches.
        longer_lengths: The lengths that test generalisation.
        test_rows: The rows of the teacher-forced test sample, for each split.
        decoded_rows: The same for rollout and free decoding.
        start_from: A shipped model's name, a run folder or a model to fine-tune. It is read at
            once. What is not given of the suite and the architecture is taken from it.
        data: Lists to train on beside fresh ones: a `Batch`, or texts as `suite.parse` takes them,
            such as a file's lines. The recipe's `own_rows` and `own_share` set the mix.

    Raises:
        InputError: For an unknown key, a value out of range, or parts that do not fit together.

    Examples:
        >>> Config(recipe={"name": "paper", "steps": 10}).recipe.learning_rate
        0.0005
    """

    name: str = "custom"
    suite: Suite = Suite()
    architecture: Architecture = Architecture()
    start_from: Start | None = None
    data: tuple[str, ...] = Field(default=(), repr=False)
    recipe: Recipe = Field(default="fast", validate_default=True)
    seed: Whole = 0
    # By default, from just above the training lengths to twice the longest of them.
    longer_lengths: tuple[Count, Count] | None = None
    # For each of the training and the longer lengths. Rollout and free decoding cost more.
    test_rows: Count = Field(default=6_000, le=1_000_000)
    decoded_rows: Count = Field(default=1_200, le=1_000_000)

    # The fields as they were given, so that a later start or recipe can fill in the rest anew.
    _given: dict[str, Any] = PrivateAttr(default_factory=dict)

    def __init__(self, /, *unnamed: Never, **fields: Any) -> None:
        _check_places(fields)
        start = fields.get("start_from")
        if not isinstance(start, Start | dict | None):
            fields["start_from"] = Start.of(start)
        if isinstance(data := fields.get("data"), str | os.PathLike):
            raise InputError('data holds the lists themselves, as in ["copy: red star solid"].')
        if isinstance(data, Batch):
            check_compatible(data, data.suite)
            fields["data"] = data.texts
        super().__init__(*unnamed, **_with_defaults(fields))
        if isinstance(data, Batch):
            check_compatible(data, self.built[0])
        # An open file or a generator can be read only once.
        self._given = fields | {"data": self.data}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def replace(self, /, **changes: Any) -> Self:
        """Make a checked copy in which nothing else has changed.

        Args:
            **changes: The new values, by field. A dict changes only those keys of the suite, the
                architecture or the recipe. A new `start_from` fills in what was never given.

        Returns:
            The copy.
        """
        if "start_from" in changes:
            return with_new_defaults(self, **changes)
        copy = type(self)(**_merged(dict(self), changes))
        copy._given = _merged(self._given, changes) | {"data": copy.data}
        return copy

    @field_validator("recipe", mode="before")
    @classmethod
    def _look_up_recipe(cls, recipe: Any, info: ValidationInfo) -> Any:
        if not isinstance(recipe, dict) or "suite" not in info.data:
            return recipe
        if recipe.keys() == Recipe.model_fields.keys():  # a dump, whose name may be any
            return Recipe(**recipe)
        start = info.data.get("start_from")
        history = start.model.history if start and start.model else ()
        return named_recipe(recipe["name"], info.data["suite"], history).replace(**recipe)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, lengths in self.splits.items():
            try:
                length_range(self.suite, lengths)
            except InputError as error:
                place = {"training": "recipe.lengths", "longer": "longer_lengths"}[key]
                raise InputError(f"{place}: {error}") from None
        self._check_sizes()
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
        start = self.start_from.model if self.start_from else None
        if start:
            check_fits(start, *self.built)
        check_tests_are_unseen(self, start.history if start else ())
        return self

    def _check_sizes(self) -> None:
        """Refuse now what would run out of memory after the run has begun."""
        suite, recipe = self.suite, self.recipe
        self.architecture.check_size(suite)
        longest = max(high for _, high in self.splits.values())
        for key, rows, size in [
            ("test_rows", self.test_rows, suite.vocab.row_size(longest)),
            ("decoded_rows", self.decoded_rows, suite.vocab.row_size(longest)),
            ("validation_rows", recipe.validation_rows, suite.vocab.row_size(longest)),
            ("batch_size", recipe.batch_size, suite.vocab.row_size(recipe.lengths[1])),
            ("own_rows", recipe.own_rows, suite.vocab.row_size(longest_trained(self))),
        ]:
            tokens = (rows + len(suite.tasks)) * size  # rounded up to every task
            limits.check_size(f"The tokens of {key}", tokens, limits.BATCH_TOKENS, "Lower it.")
        n_datasets = len(set(held_out_groups(suite, range(len(suite.tasks)))))
        items = (recipe.dataset_size or 0) * n_datasets * longest
        limits.check_size("The dataset's items", items, limits.STORED_VALUES, "Lower dataset_size.")
        if recipe.crowded_fraction or suite.held_out:
            weights, remedy = recipe.batch_size * suite.vocab.n_items, "Lower batch_size."
            limits.check_size("A batch's weights of items", weights, limits.STORED_VALUES, remedy)

    @property
    def built(self) -> tuple[Suite, Architecture]:
        """The model's own suite, whose labels the encoding decides, and its architecture."""
        return self.architecture.fit(self.suite), self.architecture

    @property
    def data_batch(self) -> Batch | None:
        """`data` as a batch, if there is any."""
        return _parsed(self.built[0], self.data) if self.data else None

    @property
    def run_name(self) -> str:
        """The default name of its folder."""
        return folder_name(self, "")

    @property
    def splits(self) -> dict[str, tuple[int, int]]:
        """The "training" lengths, and the "longer" ones if the suite has room for any."""
        return splits_after(self, ())


# What holds the keys of each table of a file. The top has no name.
TABLES: dict[str, type[Settings]] = {
    "": Config,
    "recipe": Recipe,
    "suite": Suite,
    "architecture": Architecture,
}
# A preset's name, a TOML file, or the configuration itself.
Source = str | Path | Config
AnyConfig = TypeVar("AnyConfig", bound=Config)


def with_new_defaults(config: AnyConfig, /, **changes: Any) -> AnyConfig:
    """Like `replace`, but a new start or recipe also fills in the fields that were never given."""
    return type(config)(**_merged(config._given, changes))


def folder_name(config: Config, label: str) -> str:
    """With a grid's label, which is kept as it is, after the name."""
    recipe_and_seed = f"-{config.recipe.name}-{config.seed}"
    if label:
        return _slug(config.name) + label + _slug(recipe_and_seed)
    return _slug(config.name + recipe_and_seed)


def longest_trained(config: Config, history: History = ()) -> int:
    """The longest list that this run or an earlier one trains on."""
    in_data = int(config.data_batch.lengths.max()) if config.data_batch else 0
    return max([config.recipe.lengths[1], in_data, *(run.longest for run in history)])


def splits_after(config: Config, history: History) -> dict[str, tuple[int, int]]:
    """`config.splits`, where "longer" is longer than in these earlier runs too."""
    longest, splits = longest_trained(config, history), {"training": config.recipe.lengths}
    tested_to = [run.longer_lengths[1] for run in history if run.longer_lengths]
    furthest = min(max([2 * longest, *tested_to]), config.suite.max_length)
    low, high = config.longer_lengths or (longest + 1, furthest)
    if high > longest:
        splits["longer"] = (max(low, longest + 1), high)
    return splits


def check_tests_are_unseen(config: Config, history: History) -> None:
    """Refuse "longer" or "held out" tests that training has been shown."""
    check_unseen(config.suite, history)
    if config.data_batch and config.suite.held_out:
        _check_holds_nothing_out(config.data_batch)
    longest = longest_trained(config, history)
    if config.longer_lengths and config.longer_lengths[0] <= longest:
        raise InputError(
            f"longer_lengths must start above the training lengths, which reach {longest} in "
            "this run, its data or a run that it starts from."
        )


@lru_cache(maxsize=1)  # a configuration is checked again at every change
def _parsed(suite: Suite, texts: tuple[str, ...]) -> Batch:
    try:
        return suite.parse(texts)
    except InputError as error:
        raise InputError(f"data: {error}") from None


def _check_holds_nothing_out(data: Batch) -> None:
    rows = (data.layout["held_out"] == 1).nonzero()[0]
    if len(rows):
        raise InputError(
            f"data has an item that the suite holds out, in {data[rows[0]].texts[0]!r}. "
            "Drop such lists, or drop held_out."
        )


def _with_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    """With what the start, or else the recipe, says where the fields are silent."""
    start, recipe = fields.get("start_from"), fields.get("recipe", {})
    recipe = {"name": recipe} if isinstance(recipe, str) else recipe
    if isinstance(recipe, dict):
        recipe = {"name": "tune" if start else "fast"} | recipe
    fields = fields | {"recipe": recipe}
    if isinstance(start, Start) and start.model:
        return with_inherited(fields, start.model)
    name = recipe["name"] if isinstance(recipe, dict) else getattr(recipe, "name", None)
    architecture = fields.get("architecture", {})
    if isinstance(architecture, Architecture):
        architecture = given_fields(architecture)
    if name in MADE_FOR_LENGTH_SCALING and not start and isinstance(architecture, dict):
        fields["architecture"] = {"length_scaling": True} | architecture
    return fields


def _merged(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A dict changes a table's keys. One that names another recipe starts from that recipe."""
    merged = fields | changes
    for key in changes.keys() & fields.keys() & TABLES.keys():
        old, new = fields[key], changes[key]
        old = {"name": old} if isinstance(old, str) else old
        if not isinstance(new, dict) or ("name" in new and new["name"] != dict(old).get("name")):
            continue
        merged[key] = old.replace(**new) if isinstance(old, Settings) else old | new
    return merged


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
    return Config(name=name, **preset_fields(name, {}))


def preset_fields(name: str, changes: dict[str, Any]) -> dict[str, Any]:
    """A preset settles the whole model, so its suite and architecture are objects."""
    check_choice("preset", name, PRESETS)
    _check_places(changes)
    fields: dict[str, Any] = {"suite": {}, "architecture": {}} | PRESETS[name]
    for key, value in changes.items():
        is_table = isinstance(value, dict) and key in fields
        fields[key] = fields[key] | value if is_table else value
    for key in ("suite", "architecture"):
        if isinstance(fields[key], dict):
            fields[key] = TABLES[key](**fields[key])
    return fields


def stored_config(record: Record) -> Config:
    """What a run was started with, whatever its recipe's name means today."""
    try:
        parts = {key: record[key] for key in ("suite", "architecture")}
        parts["recipe"] = Recipe(**record["training"]["recipe"])
        return Config(**record["training"] | parts)
    except (KeyError, TypeError):
        raise InputError(
            f"This {RECORD} holds no training configuration. Choose another folder."
        ) from None
