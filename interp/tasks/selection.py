"""Choose tokens: by role, by a test of their columns, or by booleans."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from interp.digests import digest
from interp.errors import InputError
from interp.tasks.columns import Column
from interp.tasks.layout import Layout
from interp.tasks.vocabulary import Roles, check_roles

if TYPE_CHECKING:
    from interp.tasks.batch import Batch
    from interp.tasks.suite import Suite

USES_ANSWER = "uses the true answer"
_NAMING_LENGTHS = 256


class Positions:
    """The queries or the keys, as arrays that broadcast to [batch, query, key].

    `positions[name]` is a column of `batch.meta`, with -1 for NA. The test of a relation is given
    both, and that of `where=` only the queries.
    """

    def __init__(self, layout: Layout, select: Callable[[np.ndarray], np.ndarray]) -> None:
        self._layout, self._select = layout, select
        self.read_answer = False

    def __getitem__(self, name: str) -> Shaped[np.ndarray, "batch _query _key"]:
        self.read_answer |= self._layout.needs_answer(name)
        column, names = self._select(self._layout[name]), self._layout.names(name)
        if names is not None:
            return Column.of(np.array([*names, ""])[column], name, names)
        values = self._layout.suite.vocab.value_names
        return Column.of(column, name, values.get(name.removeprefix("next_"), ()))

    def has_role(self, role: Roles) -> Bool[np.ndarray, "batch _query _key"]:
        """Mark the queries or keys that have a role.

        Args:
            role: One role, or a list. None stands for every token but padding.

        Returns:
            Booleans that broadcast to [batch, query, key].
        """
        return self._select(self._layout.mask(role))

    @property
    def suite(self) -> "Suite":
        """The suite that the tokens belong to."""
        return self._layout.suite


TokenTest = Callable[[Positions], np.ndarray]
Where = TokenTest | np.ndarray | Tensor | None


@dataclass(frozen=True, eq=False)
class Selection:
    """What `role=` and `where=` choose together. `booleans` belong to the rows of one batch."""

    suite: "Suite"
    roles: list[str] | None = None
    test: TokenTest | None = None
    booleans: Bool[np.ndarray, "batch pos"] | None = None

    @classmethod
    def of(cls, suite: "Suite", role: Roles = None, where: Where = None) -> "Selection":
        roles = None if role is None else check_roles(role)
        if roles == ["task"] and not suite.task_tokens:
            raise InputError("This suite has no task tokens. Choose another role.")
        if where is None or callable(where):
            return cls(suite, roles, test=where)
        return cls(suite, roles, booleans=_as_booleans(where))

    @classmethod
    def in_batch(cls, batch: "Batch", role: Roles = None, where: Where = None) -> "Selection":
        selection = cls.of(batch.suite, role, where)
        selection.check_batch(batch)
        return selection

    def of_rows(self, rows: Any) -> "Selection":
        """For `batch[rows]`."""
        return self if self.booleans is None else replace(self, booleans=self.booleans[rows])

    @property
    def uses_answer(self) -> bool:
        """Whether the test reads a column that is computed from the true answer."""
        return self.test is not None and _apply(self.test, _naming_layout(self.suite))[1]

    @property
    def is_everything(self) -> bool:
        return self.roles is None and self.test is None and self.booleans is None

    def mask(
        self, layout: Layout, rows: Int[np.ndarray, " batch"] | None = None
    ) -> Bool[np.ndarray, "batch pos"]:
        """The chosen tokens. With `rows`, the layout is of those rows of a checked batch."""
        chosen = layout.mask(self.roles)
        if self.test is not None:
            return chosen & _apply(self.test, layout)[0]
        if self.booleans is None:
            return chosen
        if rows is None:
            self.check_shape(chosen.shape)
            return chosen & self.booleans
        booleans = self.booleans[rows, : chosen.shape[1]]
        return chosen & np.pad(booleans, [(0, 0), (0, chosen.shape[1] - booleans.shape[1])])

    def check_generation(self, n_rows: int, most_tokens: int) -> None:
        """Where tasks select, generation has room for more tokens than the true answers take."""
        if self.booleans is not None and self.suite.selects:
            most_tokens = min(most_tokens, self.booleans.shape[1])
        self.check_shape((n_rows, most_tokens))

    def check_shape(self, tokens: tuple[int, ...]) -> None:
        if self.booleans is not None and self.booleans.shape != tokens:
            raise InputError(
                f"where= has booleans of shape {self.booleans.shape}, and the tokens have shape "
                f"{tokens}. Use the batch that they were made for, or write a test of the token."
            )

    def check_batch(self, batch: "Batch") -> None:
        if self.booleans is not None:
            self.check_shape((len(batch), int(batch.row_sizes.max())))

    def describe(self, names: Iterable[str]) -> str:
        """Some sites at these tokens, for a result's `intervention`."""
        return ", ".join(dict.fromkeys(names)) + self._in_words

    @cached_property
    def _in_words(self) -> str:
        described = f" at {' and '.join(self.roles)}" if self.roles else ""
        if self.booleans is not None:
            places = np.argwhere(self.booleans)
            described += f" where a mask holds ({len(places)} tokens, {digest(places, size=6)})"
        if self.test is not None:
            holds, read_answer = _apply(self.test, _naming_layout(self.suite))
            called = getattr(self.test, "__name__", "<lambda>").replace("<lambda>", "a test")
            marked = f" ({USES_ANSWER})" if read_answer else ""
            described += f" where {called} holds ({digest(holds, size=6)}){marked}"
        return described


def _as_booleans(where: Any) -> Bool[np.ndarray, "batch pos"]:
    booleans = np.array(where.cpu().detach().numpy() if isinstance(where, Tensor) else where)
    if booleans.dtype != bool or booleans.ndim != 2:
        raise InputError(
            "where= takes a test such as lambda token: token['step'] == 3, or booleans in the "
            f"shape of batch.tokens. It got {booleans.dtype} of shape {booleans.shape}."
        )
    if not booleans.any():
        raise InputError("where= has no true value, so it chooses no token.")
    return booleans


def _apply(test: TokenTest, layout: Layout) -> tuple[Bool[np.ndarray, "batch pos"], bool]:
    """Where a test holds at a real token, and whether it read the answer."""
    tokens = Positions(layout, lambda column: column[:, :, None])
    holds, shape = np.asarray(test(tokens)), (*layout["pos"].shape, 1)
    if holds.dtype != bool or holds.shape != shape:
        raise InputError(
            f"The test in where= must return a boolean for each token, of shape {shape}. It "
            f"returned {holds.dtype} of shape {holds.shape}. Compare a column: token['step'] == 3."
        )
    return holds[:, :, 0] & layout.mask(), tokens.read_answer


@lru_cache(maxsize=4)
def _naming_layout(suite: "Suite") -> Layout:
    """A list of each length under each task. A test is named by what it chooses there."""
    tasks = [task.name for task in suite.tasks if task.has_rule]
    longest = min(suite.max_length, _NAMING_LENGTHS)
    return suite.sample(longest, (1, longest), task=tasks or None, purpose="names").layout
