"""A suite is what a model is asked to do. It makes batches: sampled, typed or paired."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from interp import limits
from interp.errors import check_type
from interp.seeds import stream
from interp.tasks import text
from interp.tasks.batch import Batch
from interp.tasks.definition import SuiteDefinition, TaskNames
from interp.tasks.pairs import Pairs, make_pairs
from interp.tasks.sequences import Sequences, ascending, draw_distinct, lengths_in_turn

Length = int | tuple[int, int]


class Suite(SuiteDefinition):
    """The defaults are the paper's. Among `tasks`, a name stands for one of the paper's six.

    >>> from interp import Task
    >>> suite = Suite(tasks=["copy", Task(name="by_texture", keys=["texture"])])
    >>> suite.sample(3, length=5, seed=0).tokens.shape
    torch.Size([6, 14])
    """

    def sample(
        self,
        n: int,
        length: Length,
        *,
        seed: int = 0,
        task: TaskNames = None,
        even_lengths: bool = False,
        purpose: str = "sample",
    ) -> Batch:
        """`n` random sequences, each under every task or under those that `task` names.

        `length` is one length or an inclusive range. With `even_lengths` the lengths take turns
        instead of being drawn. Samples with different `purpose` share no draws, whatever the seeds.
        """
        n = limits.check_whole("The number of sequences", n)
        low, high = self.length_range(length)
        tasks = self.task_indices(task)
        size = n * len(tasks) * self.row_size(high)
        limits.check_size("The batch's tokens", size, limits.BATCH_TOKENS, "Sample it in parts.")

        rng = stream(seed, purpose)
        lengths = lengths_in_turn(n, low, high) if even_lengths else rng.integers(low, high + 1, n)
        span = str(low) if low == high else f"{low}-{high}"
        origin = f"{n} sequences of length {span}, seed {seed}"
        return Batch.crossed(self, self.draw(rng, lengths), tasks, origin)

    def draw(
        self,
        rng: np.random.Generator,
        lengths: Int[np.ndarray, " sequence"],
        item_log_weights: Float[np.ndarray, "sequence item_pool"] | None = None,
        label_log_weights: Float[np.ndarray, "sequence label_pool"] | None = None,
    ) -> Sequences:
        """Distinct items with ascending labels, uniform unless weights are given."""
        items = draw_distinct(rng, lengths, self.vocab.n_items, item_log_weights)
        if self.labels == "index":
            labels = np.broadcast_to(np.arange(items.shape[1]), items.shape)
        else:
            drawn = draw_distinct(rng, lengths, self.n_labels, label_log_weights)
            labels = ascending(drawn, lengths)
        return Sequences(items, labels, lengths)

    def parse(self, sequences: str | Sequence[str], *, task: TaskNames = None) -> Batch:
        """A batch of typed sequences, such as "red circle solid, blue square dotted".

        Letter case, spacing and word order are free. A number in an item is its label; without
        numbers the labels are spread evenly.
        """
        texts = [sequences] if isinstance(sequences, str) else list(sequences)
        return text.parse_batch(self, texts, task)

    def pairs(self, batch: Batch, change: str, *, seed: int = 0, to: str | None = None) -> Pairs:
        """`batch`, and an aligned copy in which each row differs in one thing.

        `change` is "task" (to `to`, or to a random other task), a feature's name (one value of
        one item), or "label" (one label, moved so that the order stays).
        """
        check_type(batch, Batch, "a batch from model.suite.sample")
        batch.check_for(self)
        return make_pairs(batch, change, seed, to)
