"""The features of items, the token ids that follow from them, and what each id stands for.

Ids run: padding, each task, EOS, then one id per (item, label) pair. A token is also a value in
each *field*: the features, "label" and "kind". The logits have one *unit* per value of each
field, and the model's input is a multi-hot vector over the same units.
"""

import itertools
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from pydantic import model_validator
from torch import Tensor

from interp import limits
from interp.errors import InputError, check_choices
from interp.settings import Settings

PAD = 0
NA = -1
ROLES = ("task", "input", "eos", "output")
PREDICTING = "predicting"
SEGMENTS = ("prompt", "answer")
# A feature cannot take a name that batch.meta, a relation or a result gives to something else.
RESERVED_NAMES = frozenset(
    {"row", "pos", "sequence", "task", "role", "segment", "length", "label", "kind", "item"}
    | {"step", "rank", "group", "position", "residual", "shared", "eos", PREDICTING, *ROLES}
    | {"mode", "intervention", "uses_answer"}
)
Roles = str | Iterable[str] | None
Size = TypeVar("Size", int, np.ndarray, Tensor)


class Feature(Settings):
    """A property that every item has.

    Attributes:
        name: Such as "size".
        values: Two or more names. They sort in the order given.
    """

    name: str
    values: tuple[str, ...]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.values) < 2:
            raise InputError(f"Feature {self.name!r} needs at least two values.")
        check_names(f"value of {self.name!r}", self.values)
        if self.name.startswith("-"):
            raise InputError(f"Rename feature {self.name!r}: '-' marks a descending sort key.")
        return self


class Vocabulary:
    """A suite's tokenizer, as `suite.vocab`. `n_labels` is None where items have no labels."""

    def __init__(
        self, features: Sequence[Feature], task_names: Sequence[str], n_labels: int | None
    ) -> None:
        self.features = tuple(features)
        self.value_names = {feature.name: feature.values for feature in features}
        self.task_names = tuple(task_names)
        self.special_names = [f"<{name}>" for name in ("pad", *task_names, "eos")]
        self.has_labels = n_labels is not None
        # Without labels the field stays, with one value, so it is always right and costs no loss.
        self.n_labels = n_labels or 1
        self.feature_sizes = [len(feature.values) for feature in features]
        self.n_items = math.prod(self.feature_sizes)

        self.eos = 1 + len(task_names)
        self.first_item = self.eos + 1
        self.size = self.first_item + self.n_items * self.n_labels
        self.eos_kind, self.item_kind = self.eos - 1, self.eos

        sizes = {feature.name: len(feature.values) for feature in features}
        self.field_sizes = sizes | {"label": self.n_labels, "kind": self.item_kind + 1}
        edges = [0, *itertools.accumulate(self.field_sizes.values())]
        self.fields = dict(zip(self.field_sizes, map(slice, edges, edges[1:]), strict=True))
        self.n_units = edges[-1]
        self._first_units = torch.tensor(edges[:-1])

        # An id counts in mixed radix, with the first feature slowest and the label fastest.
        radices = [*self.feature_sizes, self.n_labels]
        self._radices = torch.tensor(radices)
        self._strides = torch.tensor([math.prod(radices[i + 1 :]) for i in range(len(radices))])

    def prompt_size(self, length: Size) -> Size:
        """The tokens in a prompt of `length` items: its task token if any, the items and EOS."""
        return length + (2 if self.task_names else 1)

    def first_step(self, length: Size) -> Size:
        """The position that predicts the first answer item, or EOS if the answer is empty."""
        return self.prompt_size(length) - (0 if self.task_names else 1)

    def answer_size(self, prompt_size: Size) -> Size:
        """The most tokens in the right answer to a prompt, which is never the longer of the two."""
        return prompt_size

    def row_size(self, length: Size) -> Size:
        """The most tokens in a row of `length` items. `Batch.row_sizes` has those of real rows."""
        prompt_size = self.prompt_size(length)
        return prompt_size + self.answer_size(prompt_size)

    def check_batch_size(self, n_rows: int, longest: int) -> None:
        """Refuse a batch whose tokens would not fit in memory, before any is made."""
        size = n_rows * self.row_size(longest)
        limits.check_size("The batch's tokens", size, limits.BATCH_TOKENS, "Make it in parts.")

    def item_tokens(self, items: Size, labels: Size) -> Size:
        """The ids of items, by their numbers in the pool, with these labels."""
        return self.first_item + items * self.n_labels + labels

    def decode(self, tokens: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape field"]:
        """Each token's value in each field, or NA."""
        pair = (tokens - self.first_item)[..., None]
        values = pair // self._strides.to(tokens.device) % self._radices.to(tokens.device)
        kind = tokens.clamp(max=self.first_item)[..., None] - 1
        return torch.cat([values.masked_fill(pair < 0, NA), kind], dim=-1)

    def labels(self, tokens: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        """Each token's label, or NA."""
        pair = tokens - self.first_item
        return (pair % self.n_labels).masked_fill(pair < 0, NA)

    def encode(self, values: Int[Tensor, "*shape field"]) -> Int[Tensor, "*shape"]:
        """The inverse of `decode`. Features and labels count only where the kind is "item"."""
        pair = (values[..., :-1] * self._strides.to(values.device)).sum(-1)
        kind = values[..., -1]
        return torch.where(kind == self.item_kind, self.first_item + pair, kind + 1)

    def units(self, tokens: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape field"]:
        """Each token's unit in each field, or NA."""
        values = self.decode(tokens)
        return torch.where(values == NA, NA, values + self._first_units.to(tokens.device))

    def multi_hot(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape unit"]:
        units = self.units(tokens)
        hot = torch.zeros(*tokens.shape, self.n_units, device=tokens.device)
        return hot.scatter_add_(-1, units.clamp(min=0), (units != NA).to(hot.dtype))

    def split(self, logits: Float[Tensor, "*shape unit"]) -> dict[str, Float[Tensor, "*shape _"]]:
        if logits.shape[-1] != self.n_units:
            raise InputError(
                f"This suite's logits have {self.n_units} units, not {logits.shape[-1]}. "
                "Pass the output of a model that was built for it."
            )
        parts = logits.split(list(self.field_sizes.values()), dim=-1)
        return dict(zip(self.fields, parts, strict=True))

    def best_values(self, logits: Float[Tensor, "*shape unit"]) -> Int[Tensor, "*shape field"]:
        return torch.stack([part.argmax(-1) for part in self.split(logits).values()], dim=-1)

    def log_probs(
        self, logits: Float[Tensor, "*shape unit"], tokens: Int[Tensor, "*shape"]
    ) -> Float[Tensor, "*shape field"]:
        """The log-probability of each token's value in each field, and 0 where it has none."""
        units = self.units(tokens)
        chosen = self.log_softmax(logits).gather(-1, units.clamp(min=0))
        return chosen.masked_fill(units == NA, 0.0)

    def log_softmax(self, logits: Float[Tensor, "*shape unit"]) -> Float[Tensor, "*shape unit"]:
        """Within each field."""
        return torch.cat([part.log_softmax(-1) for part in self.split(logits).values()], -1)

    def kl_divergence(self, logits: Tensor, reference: Tensor) -> Tensor:
        if logits.shape != reference.shape:
            shapes = f"{tuple(logits.shape)} and {tuple(reference.shape)}"
            raise InputError(f"The logits and the reference need one shape, not {shapes}.")
        # A narrow type would round a small divergence away.
        wide = torch.promote_types(logits.dtype, torch.float32)
        log_q, log_p = self.log_softmax(logits.to(wide)), self.log_softmax(reference.to(wide))
        return (log_p.exp() * (log_p - log_q).masked_fill(log_p.isneginf(), 0.0)).sum(-1)

    @property
    def unit_names(self) -> list[tuple[str, str]]:
        """(field, value) for each unit."""
        names = self.value_names | {"label": tuple(map(str, range(self.n_labels)))}
        names["kind"] = (*self.task_names, "eos", "item")
        return [(field, value) for field, values in names.items() for value in values]

    def token_names(self, tokens: Int[Tensor, " pos"]) -> list[str]:
        """Such as "<copy>", "circle red solid #7" and "<eos>", as `to_str_tokens` gives them."""
        self.check(tokens)
        words = self._value_words()
        if self.has_labels:
            words.append([f"#{label}" for label in range(self.n_labels)])
        names = []
        for token, values in zip(tokens.tolist(), self.decode(tokens).tolist(), strict=True):
            if token < self.first_item:
                names.append(self.special_names[token])
            else:
                names.append(" ".join(field[values[i]] for i, field in enumerate(words)))
        return names

    def _value_words(self) -> list[list[str]]:
        """Each feature's values as they are typed. One that two features have says whose it is."""
        times = Counter(fold(value) for feature in self.features for value in feature.values)
        return [
            [value if times[fold(value)] == 1 else f"{name}={value}" for value in values]
            for name, values in self.value_names.items()
        ]

    def check(self, tokens: Tensor) -> None:
        if tokens.numel() == 0:
            raise InputError(f"Tokens of shape {tuple(tokens.shape)} are empty. Pass at least one.")
        if tokens.is_floating_point() or tokens.dtype == torch.bool:
            raise InputError(
                f"Expected integer token ids, not a {tokens.dtype} tensor of shape "
                f"{tuple(tokens.shape)}. Pass batch.tokens."
            )
        for extreme in map(int, tokens.aminmax()):
            if not 0 <= extreme < self.size:
                raise InputError(
                    f"Token id {extreme} is outside this suite's range, 0 to {self.size - 1}. "
                    "Make tokens with model.suite.sample or model.to_tokens."
                )


def check_roles(role: Roles) -> list[str]:
    """One role or several, as a list. None stands for every token but padding."""
    return list(ROLES) if role is None else check_choices("role", role, (*ROLES, PREDICTING))


def check_names(kind: str, names: Sequence[str]) -> None:
    """Typed sequences ignore letter case and spacing, so names must differ in more than that."""
    seen = set()
    for name in names:
        folded = fold(name)
        if not folded:
            raise InputError(f"A {kind} has an empty name.")
        if folded in seen:
            raise InputError(f"The {kind} {name!r} appears twice. Give each its own name.")
        seen.add(folded)


def fold(text: str) -> str:
    """Unicode's caseless match, with accents composed and spacing evened."""
    folded = unicodedata.normalize("NFD", text).casefold()
    return " ".join(unicodedata.normalize("NFC", folded).split())
