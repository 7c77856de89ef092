"""What a model's weights have been trained on, which decides what may be called unseen."""

from collections.abc import Sequence
from typing import Any, Self

from interp.settings import Count, Settings
from interp.tasks import Suite
from interp.tasks.held_out import read_held_out


class PastRun(Settings):
    """One run in a model's history. Its `recipe` is empty if nothing recorded it."""

    tasks: tuple[str, ...]
    held_out: tuple[str, ...]
    longest: Count
    longer_lengths: tuple[Count, Count] | None = None
    recipe: dict[str, Any]

    @classmethod
    def of(cls, suite: Suite, training: dict[str, Any] | None) -> Self:
        """From a record's `training`. Without one, any length may have been seen."""
        shown = {"tasks": suite.task_names, "held_out": suite.held_out}
        if training is None:
            return cls(**shown, longest=suite.max_length, recipe={})
        recipe, longer = training["recipe"], training["longer_lengths"]
        return cls(**shown, longest=recipe["lengths"][1], longer_lengths=longer, recipe=recipe)

    def showed_what_is_held_out(self, suite: Suite) -> bool:
        tasks = list(dict.fromkeys([*self.tasks, *suite.task_names]))
        shown = ~read_held_out(self.held_out, suite.features, self.tasks)
        held_out = read_held_out(suite.held_out, suite.features, tasks)[: len(self.tasks)]
        return bool((shown & held_out).any())


History = Sequence[PastRun]
