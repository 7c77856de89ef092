"""Adversarial training: the lists that a run was given or has found, to mix with fresh ones."""

import numpy as np
import torch
from torch import Tensor

from interp import Batch, Transformer
from interp.analyses.failures import hill_climb, least_margins
from interp.seeds import stream
from interp.tasks.sampling import mutate
from interp.tasks.sequences import Sequences, joined
from training.config import Config
from training.data import fresh_lists

_SELECT_EVERY = 25


class ReplayBuffer:
    """What the searches find depends on the weights of their time, so a checkpoint holds it."""

    def __init__(self, config: Config, model: Transformer) -> None:
        self.recipe, self.seed, self.model = config.recipe, config.seed, model
        self.lists = config.data_batch
        self.searches = 0

    def search_if_due(self, step: int) -> None:
        """Add every list that a search ends on, wrong or nearly so."""
        recipe, suite = self.recipe, self.model.suite
        if not recipe.search_every or step < self.searches * recipe.search_every:
            return
        rng = stream(self.seed, "training search", self.searches)
        length = recipe.search_lengths[self.searches % len(recipe.search_lengths)]
        length = min(length, recipe.lengths[1])
        lengths = np.full(max(1, recipe.search_items // length), length)
        # From uniform lists, one change at a time seldom reaches a tight cluster of labels.
        starts = fresh_lists(recipe, suite, lengths, rng)
        rounds = range(recipe.search_rounds)
        ends = hill_climb(self.model, starts, rounds, rng, self._select_weakest, _SELECT_EVERY)
        self.lists = ends if self.lists is None else self.lists + ends
        self.searches += 1

    def batch(self, step: int) -> Batch | None:
        """The rows that this step replays, some with one mutation."""
        if self.lists is None:
            return None
        rng, count = stream(self.seed, "own lists", step), self.recipe.own_rows
        # A search of short lists ends on more of them, and must not count for more.
        shares = self.lists.lengths / self.lists.lengths.sum() if self.searches else None
        drawn, rows = self.lists[rng.choice(len(self.lists), count, p=shares)], np.arange(count)
        both = joined([drawn.sequences[drawn.sequence], mutate(drawn, rng).sequences])
        is_changed = rng.random(count) < self.recipe.changed_fraction
        return Batch(drawn.suite, both, np.where(is_changed, rows + count, rows), drawn.task)

    def state(self) -> dict[str, Tensor]:
        if self.lists is None or not self.searches:
            return {}
        lists = self.lists.sequences[self.lists.sequence]
        arrays = {"items": lists.items, "labels": lists.labels, "lengths": lists.lengths}
        arrays |= {"task": self.lists.task, "searches": np.array([self.searches])}
        return {name: torch.tensor(array, dtype=torch.int32) for name, array in arrays.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        if not state:
            return
        arrays = {name: tensor.long().numpy() for name, tensor in state.items()}
        task, self.searches = arrays.pop("task"), arrays.pop("searches").item()
        self.lists = Batch(self.model.suite, Sequences(**arrays), np.arange(len(task)), task)

    def _select_weakest(self, lists: Batch) -> Batch:
        """The safest third of the lists gives way to copies of the weakest third.

        Once a model is nearly mended, its failures lie hundreds of changes from any random list.
        """
        weakest_first = least_margins(self.model, lists).argsort(kind="stable")
        return lists[np.resize(weakest_first[: len(lists) - len(lists) // 3], len(lists))]
