"""A task is a rule that gives the answer to a sequence: by sort keys, or by a user's function."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from jaxtyping import Bool, Int, Integer
from pydantic import field_serializer, field_validator, model_serializer, model_validator

from interp.digests import digest
from interp.errors import InputError, check_choice, check_choices, is_collection
from interp.settings import Count, Settings
from interp.tasks.columns import Columns, ValueNames
from interp.tasks.vocabulary import NA

if TYPE_CHECKING:
    from interp.tasks.suite import Suite

POSITION = "position"

TaskNames = str | Iterable[str] | None
Items = Mapping[str, Int[np.ndarray, "sequence item"]]
Order = Int[np.ndarray, "sequence item"]
RuleFunction = Callable[[Items], Any]
Returns = Literal["keys", "positions"]

_FUNCTIONS: dict[str, tuple[RuleFunction, Returns]] = {}


class Task(Settings):
    """A rule that sorts items, and may then leave some out.

    It sorts by each key in turn, with ties in input order. Then `where`, `distinct` and `first`
    apply, in that order. The answer may be empty.

    Attributes:
        name: What tables and prompts call it.
        keys: Each is a feature's name or "position", and a leading "-" reverses it. With None, the
            rule is the function registered under this name: see `register_task`.
        where: Filter: keep the items that have these values, as in {"color": "red"}. A feature may
            have a list of values, and an item must fit every feature that is named.
        distinct: Remove duplicates: keep the first item with each value of this feature, or with
            each combination of a list of features.
        first: Keep at most this many.
        returns: What the task's function gives. `register_task` sets it.

    Examples:
        >>> import interp
        >>> reds = Task(name="reds", keys=["position"], where={"color": "red"})
        >>> batch = interp.Suite(tasks=[reds]).parse("red star solid, blue star solid")
        >>> batch.answer_lengths.tolist()
        [1]
    """

    name: str
    keys: tuple[str, ...] | None
    where: tuple[tuple[str, tuple[str, ...]], ...] = ()  # not a dict, because a task is hashed
    distinct: str | tuple[str, ...] | None = None
    first: Count | None = None
    returns: Returns = "keys"

    @property
    def function(self) -> RuleFunction | None:
        """The registered function, for a task without keys."""
        if self.keys is not None or self.name not in _FUNCTIONS:
            return None
        function, returns = _FUNCTIONS[self.name]
        if returns != self.returns:
            raise InputError(
                f"Task {self.name!r} has returns={self.returns!r}, and its function was registered "
                f"with returns={returns!r}. Make them agree."
            )
        return function

    @property
    def has_rule(self) -> bool:
        """False for a function that this process has not registered."""
        return self.keys is not None or self.function is not None

    @property
    def selects(self) -> bool:
        """Whether an answer can be anything but a rearrangement of the input."""
        return bool(self.where or self.distinct or self.first) or self.returns == "positions"

    @property
    def group_by(self) -> str | None:
        """The feature whose values form runs in the answer, if there is one."""
        first = self.keys[0].removeprefix("-") if self.keys else POSITION
        return None if first == POSITION else first

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.model_dump().items())

    @field_validator("where", mode="before")
    @classmethod
    def _as_pairs(cls, where: Any) -> Any:
        is_stored = isinstance(where, tuple) and all(isinstance(pair, tuple) for pair in where)
        if not (is_stored or isinstance(where, Mapping | None)):
            raise InputError('Name features and their values, as in {"color": "red"}.')
        pairs = []
        for feature, values in dict(where or ()).items():
            listed = list(values) if is_collection(values) else [values]
            if not listed or not all(isinstance(value, str) for value in listed):
                raise InputError(f"Give {feature} the name of a value or several, not {values!r}.")
            pairs.append((feature, sorted(set(listed))))
        return sorted(pairs, key=str)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.returns == "positions" and self.keys is not None:
            raise InputError("Only a function returns positions. See interp.register_task.")
        return self

    @field_serializer("where")
    def _as_table(self, where: tuple) -> dict[str, tuple[str, ...]]:
        return dict(where)

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: Callable) -> dict[str, Any]:
        """Runs are told apart by checksums of this, which a new field must not change."""
        fields = type(self).model_fields
        return {
            name: value
            for name, value in dump(self).items()
            if getattr(self, name) != fields[name].default
        }


@overload
def register_task(function: RuleFunction, *, returns: Returns = "keys") -> Task: ...
@overload
def register_task(*, returns: Returns) -> Callable[[RuleFunction], Task]: ...
def register_task(
    function: RuleFunction | None = None, *, returns: Returns = "keys"
) -> Task | Callable[[RuleFunction], Task]:
    """Make a task from a function that returns sort keys, or the answer's positions in the input.

    A model refuses a function of this name that gives other answers than it was made for.

    Args:
        function: It gets a [sequence, item] array of integers for each feature and for "position",
            all of one length. Its name becomes the task's.
        returns: "keys": it gives a sort key of that shape, or a tuple of them. "positions": it
            gives [sequence, step] input positions, as an array or a list for each sequence. They
            may repeat, and -1 stands for no item. An answer is never longer than its input.

    Returns:
        The task, for a `Suite`. Without a function, a decorator that makes it.

    Examples:
        >>> @register_task
        ... def odd_positions_last(items):
        ...     return items["position"] % 2
        >>> odd_positions_last
        Task(name='odd_positions_last', keys=None)
        >>> @register_task(returns="positions")
        ... def every_other(items):
        ...     return items["position"][:, ::2]
    """
    if function is None:
        return partial(register_task, returns=returns)
    task = Task(name=function_name("task", function), keys=None, returns=returns)
    _FUNCTIONS[task.name] = function, returns
    return task


def check_fits_features(task: Task, names: ValueNames) -> None:
    """Refuse a task that names a feature or a value which the items lack."""
    for key in task.keys or ():
        check_choice(f"sort key of {task.name!r}:", key.removeprefix("-"), [*names, POSITION])
    for feature, values in task.where:
        check_choice(f"feature in `where` of {task.name!r}:", feature, names)
        check_choices(f"{feature} in `where` of {task.name!r}:", values, names[feature])
    if task.distinct is not None:
        check_choices(f"feature in `distinct` of {task.name!r}:", task.distinct, names)


def function_name(kind: str, function: Callable) -> str:
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise InputError(f"A {kind} takes its function's name. Write the function with def.")
    return name


def answer_order(
    suite: "Suite",
    items: Integer[np.ndarray, "batch item"],
    lengths: Integer[np.ndarray, " batch"],
    tasks: Integer[np.ndarray, " batch"],
) -> Int[np.ndarray, "batch item"]:
    """The input position of each answer item, under each row's own task, and then NA.

    Every true answer comes from here: a batch's tokens, and the columns of its layout.
    """
    order = _unchecked_order(suite, items, lengths, tasks)
    if suite.labels == "shuffled" and any(task.keys is None for task in suite.tasks):
        # Shuffled labels hide the input's order, so the sorted input must give the same answer.
        is_real = np.arange(items.shape[1]) < lengths[:, None]
        sorted_input = np.take_along_axis(items, np.lexsort([items, ~is_real]), axis=1)
        sorted_order = _unchecked_order(suite, sorted_input, lengths, tasks)
        differs = (in_order(items, order) != in_order(sorted_input, sorted_order)).any(axis=1)
        if differs.any():
            raise _needs_input_order([suite.task_names[task] for task in np.unique(tasks[differs])])
    return order


def in_order(values: Integer[np.ndarray, "sequence item"], order: Order) -> Order:
    """Each answer item's value, and NA after the answer's end."""
    return np.where(order == NA, NA, np.take_along_axis(values.astype(int), order, axis=1))


def _unchecked_order(
    suite: "Suite",
    items: Integer[np.ndarray, "batch item"],
    lengths: Integer[np.ndarray, " batch"],
    tasks: Integer[np.ndarray, " batch"],
) -> Int[np.ndarray, "batch item"]:
    position = np.broadcast_to(np.arange(items.shape[1]), items.shape)
    columns = suite.feature_values(items) | {POSITION: position}
    order = position.copy()
    for index in np.unique(tasks):
        rows = tasks == index
        chosen = {name: column[rows] for name, column in columns.items()}
        task, names = suite.tasks[index], suite.vocab.value_names
        ordered = _task_order(task, chosen, lengths[rows], names)
        order[rows] = _selected(task, ordered, chosen, names) if task.selects else ordered
    return order


def _task_order(
    task: Task, columns: Items, lengths: Int[np.ndarray, " sequence"], names: ValueNames
) -> Order:
    """What a task's keys or its function give, with NA for no item."""
    is_padding = columns[POSITION] >= lengths[:, None]
    if task.keys is not None:
        keys = [-columns[key[1:]] if key[0] == "-" else columns[key] for key in task.keys]
        return np.where(is_padding, NA, np.lexsort([*keys[::-1], is_padding]))
    if task.function is None:
        raise InputError(
            f"Task {task.name!r} is a Python function that this process has not registered. "
            "Import the file that defines it. On the command line: sortlens --import FILE ..."
        )
    # One call per length, so that a user's function never sees padding.
    order = np.full(is_padding.shape, NA)
    read = _checked_positions if task.returns == "positions" else _order_of_keys
    for length in np.unique(lengths):
        rows = lengths == length
        unpadded = {name: column[rows, :length] for name, column in columns.items()}
        result = task.function(Columns(unpadded.items(), names))
        order[rows, :length] = read(task, result, unpadded[POSITION].shape)
    return order


def _selected(task: Task, order: Order, columns: Items, names: ValueNames) -> Order:
    """What `where`, `distinct` and `first` leave of an order, moved to the front."""
    is_kept = order != NA
    for feature, values in task.where:
        numbers = [names[feature].index(value) for value in values]
        is_kept &= np.isin(in_order(columns[feature], order), numbers)
    if task.distinct:
        features = [task.distinct] if isinstance(task.distinct, str) else task.distinct
        is_kept = _first_of_each([in_order(columns[name], order) for name in features], is_kept)
    if task.first:
        is_kept &= is_kept.cumsum(axis=1) <= task.first
    kept_first = (~is_kept).argsort(axis=1, kind="stable")
    return np.take_along_axis(np.where(is_kept, order, NA), kept_first, axis=1)


def _first_of_each(
    features: list[Order], among: Bool[np.ndarray, "sequence item"]
) -> Bool[np.ndarray, "sequence item"]:
    rows, places = np.nonzero(among)
    values = np.stack([rows, *(feature[among] for feature in features)])
    _, firsts = np.unique(values, axis=1, return_index=True)
    is_first = np.zeros_like(among)
    is_first[rows[firsts], places[firsts]] = True
    return is_first


def _checked_positions(task: Task, result: Any, shape: tuple[int, ...]) -> Order:
    """The positions that a task's function gave, padded with NA."""
    n_sequences, length = shape
    answers = [np.asarray(answer) for answer in result] if is_collection(result) else []
    are_whole = all(a.ndim == 1 and (a.dtype.kind in "iu" or a.size == 0) for a in answers)
    if len(answers) != n_sequences or not are_whole or isinstance(result, tuple):
        raise InputError(
            f"Task {task.name!r} must return a row of whole numbers for each sequence: its "
            "answer's positions in the input. For a mask, use np.where(mask, position, -1)."
        )
    order = np.full(shape, NA)
    for row, answer in enumerate(answers):
        positions = answer[answer != NA]
        if len(positions) > length or ((positions < 0) | (positions >= length)).any():
            raise InputError(
                f"Task {task.name!r} gave the positions {positions.tolist()} for {length} items. "
                f"Give at most {length}, each from 0 to {length - 1}, or -1 for no item."
            )
        order[row, : len(positions)] = positions
    return order


def _order_of_keys(task: Task, result: Any, shape: tuple[int, ...]) -> Order:
    """The order of the sort keys that a task's function gave."""
    keys = [np.asarray(key) for key in (result if isinstance(result, Sequence) else [result])]
    if not keys or any(key.shape != shape or np.isnan(key).any() for key in keys):
        raise InputError(
            f"Task {task.name!r} must return one or more sort keys of shape {shape} without "
            f"NaN. It returned shapes {[key.shape for key in keys]}."
        )
    return np.lexsort(keys[::-1])


def check_ignore_input_order(suite: "Suite") -> None:
    """Refuse tasks whose answers depend on the order of the input, which shuffled labels hide."""
    if suite.repeats:
        raise InputError(
            "With repeats=True, equal items keep their input order under every task, and "
            "shuffled labels do not show that order. Drop repeats, or labels='shuffled'."
        )
    leaving_ties = [
        task.name
        for task in suite.tasks
        if task.keys is not None and not _sorts_by_all(task, suite.feature_names)
    ]
    if leaving_ties:
        raise _needs_input_order(leaving_ties)
    rule_checksums(suite)  # which runs each function, and `answer_order` checks all its answers


def _sorts_by_all(task: Task, features: Sequence[str]) -> bool:
    """Whether each feature that varies in an answer is a sort key before "position" is."""
    names = [key.removeprefix("-") for key in (*(task.keys or ()), POSITION)]
    fixed = {feature for feature, values in task.where if len(values) == 1}
    return set(features) - fixed <= set(names[: names.index(POSITION)])


def _needs_input_order(task_names: list[str]) -> InputError:
    return InputError(
        f"The answers of {', '.join(task_names)} depend on the order of the input, which shuffled "
        "labels do not show. Pass tasks= that sort by every feature and so leave no ties, as "
        "sort_shape and sort_color do."
    )


def rule_checksums(suite: "Suite") -> dict[str, str]:
    """A checksum of the answers of each function task that this process has registered."""
    return {
        task.name: _checksum(suite, index, task.function)
        for index, task in enumerate(suite.tasks)
        if task.function
    }


def check_rules(suite: "Suite", known: Mapping[str, str]) -> None:
    """Refuse a function whose answers have changed since a model stored these checksums."""
    for name, checksum in rule_checksums(suite).items():
        if known.get(name, checksum) != checksum:
            raise InputError(
                f"Task {name!r} now gives other answers than it did for this model. Restore the "
                "function, or train a new model in another folder."
            )


@lru_cache(maxsize=64)
def _checksum(suite: "Suite", task: int, function: RuleFunction) -> str:
    """Run folders store this, so the sample must never change. RandomState's stream is frozen."""
    rng, longest = np.random.RandomState(0), min(12, suite.max_length)
    if suite.repeats:
        items = rng.randint(suite.vocab.n_items, size=(64, longest))
    else:
        items = np.stack([rng.permutation(suite.vocab.n_items)[:longest] for _ in range(64)])
    lengths, tasks = np.resize([min(8, longest), longest], len(items)), np.full(len(items), task)
    order = answer_order(suite, items, lengths, tasks)
    for row in range(len(items)):
        if (answer_order(suite, items[[row]], lengths[[row]], tasks[[row]]) != order[row]).any():
            raise InputError(
                f"Task {suite.tasks[task].name!r} gives a sequence another answer alone than in a "
                "batch. Draw nothing at random, and reduce along axis 1 only."
            )
    if not suite.tasks[task].selects:  # stored checksums count each row's padding as its own place
        order = np.where(order == NA, np.arange(longest), order)
    return digest(order.astype(np.uint8), size=16)
