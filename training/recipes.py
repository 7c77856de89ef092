"""How a model is trained."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from interp import Suite
from interp.errors import InputError, check_choice
from interp.model.history import History
from interp.settings import Amount, Count, Fraction, Settings, Whole

Positive = Annotated[Amount, Field(gt=0)]
Beta = Annotated[Amount, Field(lt=1)]

_NEED_FRESH_SEQUENCES = (
    "lengths_per_batch",
    "length_power",
    "crowded_fraction",
    "clustered_fraction",
    "excerpt_fraction",
)


class Recipe(Settings):
    """How a model is trained. The defaults are plain Adam on fresh sequences.

    Attributes:
        name: What tables and folders call it.
        steps: How many updates.
        batch_size: Rows in each.
        lengths: The shortest and the longest training sequence.
        dataset_size: Draw this many sequences once, as the paper does, in place of fresh ones.
        restart_epochs: Begin each pass over that dataset with a new batch.
        lengths_per_batch: How many lengths a batch may mix. Fewer are faster.
        length_power: Draw a length in proportion to this power of it.
        crowded_fraction: The share of sequences that get the large groups of long ones, and the
            share that get their close labels.
        clustered_fraction: The share of sequences whose labels come in tight clusters, with wide
            gaps between them. This takes the place of their crowded labels.
        excerpt_fraction: The share of sequences that are cut from a longer one: a stretch of its
            answer, and a few other items. This takes the place of both kinds above.
        hard_fraction: The share of a batch that is the hardest of three times as many rows: those
            with the least margin at their worst step.
        own_rows: The rows that a step draws from the run's `data` and from what its searches have
            ended on, beside its fresh ones.
        own_share: Their share of the loss.
        changed_fraction: The share of them that get one random change, as in a search.
        search_every: Steps between searches for failures, as in `interp.find_failures`.
        search_lengths: The lengths of the searches' lists, in turn. None goes beyond `lengths`.
        search_items: How many items a search's lists have between them.
        search_rounds: How many changes it tries on each list.
        special_token_weight: The weight in the loss of the task token and of EOS. A row's items
            share a weight of one.
        objective: "standard", or the "authors" loss with their embeddings.
        optimizer: "adamw", or "soap" for the matrices.
        learning_rate: At the plateau.
        betas: The optimizer's.
        weight_decay: For matrices only.
        clip_norm: The largest norm of the gradient.
        warmup_steps: Over which the rate rises from 0.
        cooldown_fraction: The last share of the steps, over which it falls to 0.
        precision: "auto" takes bfloat16 where it is native, and float32 elsewhere.
        evaluations: Points on the learning curves.
        validation_rows: Rows behind each point, for each range of lengths.
        keep: The "last" weights, or the "best" on validation.
    """

    name: str = "custom"
    steps: Count = Field(le=1_000_000_000)
    batch_size: Count = Field(default=128, le=65_536)

    lengths: tuple[Count, Count] = (5, 25)
    dataset_size: Count | None = Field(default=None, le=10_000_000)
    restart_epochs: bool = False
    lengths_per_batch: Count | None = None
    length_power: Amount = Field(default=0.0, le=100)
    crowded_fraction: Fraction = 0.0
    clustered_fraction: Fraction = 0.0
    excerpt_fraction: Fraction = 0.0
    hard_fraction: Fraction = 0.0

    own_rows: Count = Field(default=48, le=65_536)
    own_share: Fraction = 0.4
    changed_fraction: Fraction = 0.0
    search_every: Count | None = None
    search_lengths: tuple[Count, ...] = Field(default=(8, 3, 5, 12, 2), min_length=1)
    search_items: Count = Field(default=1_200, le=1_000_000)
    search_rounds: Count = 100

    special_token_weight: Amount = 1.0
    objective: Literal["standard", "authors"] = "standard"

    optimizer: Literal["adamw", "soap"] = "adamw"
    learning_rate: Positive
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: Amount = 0.0
    clip_norm: Positive | None = None
    warmup_steps: Whole = 0
    cooldown_fraction: Fraction = 0.0
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    evaluations: Count = 20
    validation_rows: Count = Field(default=192, le=1_000_000)
    keep: Literal["last", "best"] = "last"

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in (*_NEED_FRESH_SEQUENCES, "hard_fraction"):
            if self.dataset_size and getattr(self, key):
                raise InputError(f"{key} needs fresh sequences. Drop it, or drop dataset_size.")
        if self.restart_epochs and not self.dataset_size:
            raise InputError("Fresh sequences have no epochs. Drop restart_epochs.")
        if self.objective == "authors" and self.special_token_weight != 1:
            raise InputError(
                "The authors' objective gives every term full weight. Set special_token_weight = 1."
            )
        return self

    def rate_factor(self, step: int) -> float:
        """The schedule: a linear rise, a plateau and a linear fall.

        Args:
            step: From 0.

        Returns:
            What the learning rate is multiplied by.
        """
        rising = (step + 1) / max(self.warmup_steps, 1)
        falling = (self.steps - step) / max(self.cooldown_fraction * self.steps, 1)
        return min(rising, 1.0, falling)


def paper(suite: Suite) -> Recipe:
    """Table S1."""
    multi_task = len(suite.tasks) > 1
    return Recipe(
        name="paper",
        steps=38_000 if multi_task else 32_000,
        learning_rate=5e-4 if multi_task else 1e-4,
        dataset_size=100_000,
        evaluations=76 if multi_task else 64,
        validation_rows=1_200,
        keep="best",
    )


def authors(suite: Suite) -> Recipe:
    """The authors' released code, which differs from the paper's text."""
    return paper(suite).replace(
        name="authors", objective="authors", restart_epochs=True, evaluations=180
    )


def fast(suite: Suite) -> Recipe:
    """The paper's model and data, better optimised."""
    return Recipe(
        name="fast",
        steps=6_000,
        batch_size=64,
        lengths_per_batch=1,
        special_token_weight=0.07,
        learning_rate=3e-3,
        betas=(0.9, 0.98),
        weight_decay=0.1,
        clip_norm=1.0,
        warmup_steps=100,
        cooldown_fraction=0.6,
    )


def quick(suite: Suite) -> Recipe:
    """The paper's accuracy in the least time."""
    return fast(suite).replace(
        name="quick",
        steps=1_250,
        lengths_per_batch=2,
        length_power=1.0,
        crowded_fraction=0.7,
        optimizer="soap",
        learning_rate=5e-3,
        betas=(0.9, 0.95),
        warmup_steps=50,
        cooldown_fraction=0.4,
        evaluations=10,
    )


def exact(suite: Suite) -> Recipe:
    """For whole answers that are right, well past the training lengths."""
    return fast(suite).replace(
        name="exact",
        steps=34_000,
        lengths=(1, 25),
        lengths_per_batch=2,
        crowded_fraction=0.5,
        learning_rate=2e-3,
    )


def tune(suite: Suite) -> Recipe:
    """For going on from a trained model: gentle enough to keep what it knows."""
    return fast(suite).replace(name="tune", learning_rate=1e-4, weight_decay=0.0)


def mend(suite: Suite) -> Recipe:
    """For a trained model: search for its failures, train on all that were found, and repeat."""
    return tune(suite).replace(
        name="mend",
        steps=18_000,
        batch_size=24,
        lengths=(1, 25),
        lengths_per_batch=2,
        crowded_fraction=0.5,
        clustered_fraction=0.6,
        changed_fraction=0.75,
        search_every=120,
        search_lengths=(8, 3, 12, 5, 9, 2),
        search_items=900,
        search_rounds=150,
        optimizer="soap",
        learning_rate=2e-4,
        betas=(0.9, 0.95),
        cooldown_fraction=0.9,  # the rate sets a floor under the failures
        precision="float32",
    )


RECIPES = {recipe.__name__: recipe for recipe in (fast, quick, paper, authors, exact, tune, mend)}
# A new model gets length scaling under these, unless its architecture says otherwise.
MADE_FOR_LENGTH_SCALING = ("quick", "exact")


def named_recipe(name: str, suite: Suite, history: History = ()) -> Recipe:
    """After a `history`, "tune" draws sequences as its last run did, and "mend" none longer."""
    check_choice("recipe", name, RECIPES)
    recipe = RECIPES[name](suite)
    earlier = history[-1].recipe if history else {}
    if name == "mend" and earlier:
        return recipe.replace(lengths=(1, earlier["lengths"][1]))
    if name != "tune":
        return recipe
    draws = [key for key in ("lengths", *_NEED_FRESH_SEQUENCES) if key in earlier]
    return recipe.replace(**{key: earlier[key] for key in draws})
