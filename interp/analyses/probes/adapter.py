"""One adapter around a probe's estimator, so that every score is about the user's own classes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone, is_classifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from interp.analyses.probes.estimators import grouped_folds, skorch_prefixes
from interp.analyses.probes.targets import as_numbers, sorted_classes
from interp.errors import InputError
from interp.seeds import forked_generators, torch_stream


@dataclass(frozen=True, eq=False)
class Adapter:
    """An estimator of some `columns` of a target. A classifier has one column, and its `classes`.

    Outside the adapter, a target is as the user gave it. Only classes that scikit-learn cannot
    hold, such as intervals, are numbered in order. A torch module inside gets what torch needs.
    """

    estimator: Any
    columns: list[int]
    classes: np.ndarray | None = None

    def __getattr__(self, name: str) -> Any:
        """So that a user's scorer can read the estimator's own attributes."""
        if name.startswith("_") or name == "estimator":
            raise AttributeError(name)
        return getattr(self.estimator, name)

    def __getitem__(self, step: Any) -> Any:
        return self.estimator[step]

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)

    def encode(self, table: pd.DataFrame, name: str) -> np.ndarray:
        """Its columns of a target, as scorers get them."""
        own = table.iloc[:, self.columns]
        if self.classes is None:
            return as_numbers(own, name)
        if self.is_numbered:
            return _places(own.iloc[:, 0].tolist(), self.classes)
        return np.array(own.iloc[:, 0].tolist())

    def decode(self, labels: np.ndarray) -> np.ndarray:
        return self.classes[labels] if self.classes is not None and self.is_numbered else labels

    @property
    def is_numbered(self) -> bool:
        if self.classes is None or self.classes.dtype.kind in "biuU":
            return False
        return self.classes.dtype.kind != "f" or bool((self.classes % 1).any())

    @property
    def classes_(self) -> np.ndarray:
        """The class of each column of `predict_proba`."""
        if self.classes is not None and self._modules:
            # A module has an output for every class, whichever it has been trained on.
            return np.arange(len(self.classes)) if self.is_numbered else self.classes
        if self.classes is not None and not hasattr(self.estimator, "classes_"):
            raise InputError(
                f"This score needs the order of the classes, and {type(self.estimator).__name__} "
                "has no classes_. Set it in fit, as in self.classes_ = np.unique(y)."
            )
        return self.estimator.classes_

    def fitted(
        self, values: np.ndarray, target: np.ndarray, folds: np.ndarray, seed: int
    ) -> Adapter:
        """A fitted copy, whose own cross-validation keeps `folds` whole."""
        if len(np.unique(target)) < 2:
            raise ValueError("its rows hold fewer than two values of the target")
        copy = clone(self.estimator)
        copy.set_params(**grouped_folds(copy, values, target, folds))
        if self._modules:
            target = self._for_module(copy, target)
        own_seed = torch_stream(seed, "probe").initial_seed()
        with forked_generators(self._device, own_seed), torch.enable_grad():
            return replace(self, estimator=copy.fit(self._cast(values), target))

    def predict(self, values: np.ndarray) -> np.ndarray:
        with forked_generators(self._device):  # skorch draws from them even to predict
            predicted = np.asarray(self.estimator.predict(self._cast(values)))
        if self.classes is None:
            if predicted.size != len(values) * len(self.columns):
                raise ValueError(f"it does not give {len(self.columns)} number(s) for each row")
            return predicted.ravel() if len(self.columns) == 1 else predicted
        if not self._modules:
            return predicted
        if (is_spare := predicted >= len(self.classes)).any():
            predicted = np.where(is_spare, self.predict_proba(values).argmax(axis=1), predicted)
        return self.classes_[predicted]

    @available_if(lambda self: hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, values: np.ndarray) -> np.ndarray:
        with forked_generators(self._device):
            probabilities = self.estimator.predict_proba(self._cast(values))
        if probabilities.shape[1] > len(self.classes_):  # a module with outputs to spare
            probabilities = probabilities[:, : len(self.classes_)]
            return probabilities / probabilities.sum(axis=1, keepdims=True)
        return probabilities

    @cached_property
    def _modules(self) -> list[str]:
        return skorch_prefixes(self.estimator)

    @property
    def _device(self) -> str | torch.device:
        if not self._modules:
            return "cpu"
        device = self.estimator.get_params()[f"{self._modules[-1]}device"]
        return device if isinstance(device, str | torch.device) else "cpu"

    def _for_module(self, unfitted: Any, target: np.ndarray) -> np.ndarray:
        """The target as a torch loss takes it. A regressor's loss is wrapped to that end."""
        key = f"{self._modules[-1]}criterion"
        if self.classes is None:
            unfitted.set_params(**{key: partial(_MatchedLoss, unfitted.get_params()[key])})
            return target.astype(np.float32).reshape(len(target), -1)
        places = _places(target.tolist(), self.classes_)
        is_binary = f"{self._modules[-1]}threshold" in unfitted.get_params()
        if is_binary and len(self.classes) > 2:
            raise ValueError(f"a binary classifier cannot learn {len(self.classes)} classes")
        return places.astype(np.float32) if is_binary else places

    def _cast(self, values: np.ndarray) -> np.ndarray:
        """To the precision of a module's weights. A class has torch's default."""
        if not self._modules:
            return values
        module = self.estimator.get_params()[f"{self._modules[-1]}module"]
        weights = list(module.parameters()) if isinstance(module, torch.nn.Module) else []
        dtype = weights[0].dtype if weights else torch.get_default_dtype()
        return values.astype(np.float64 if dtype == torch.float64 else np.float32, copy=False)


def adapters_for(estimator: Any, table: pd.DataFrame, name: str) -> list[Adapter]:
    """One for each of the target's outputs, or one for all if a regressor can take them at once."""
    columns = list(range(table.shape[1]))
    if not is_classifier(estimator):
        if get_tags(estimator).target_tags.multi_output or skorch_prefixes(estimator):
            return [Adapter(estimator, columns)]
        return [Adapter(estimator, [column]) for column in columns]
    if (table.select_dtypes("floating") % 1 != 0).any(axis=None):
        raise InputError(
            f"Target {name!r} holds fractions, and the estimator is a classifier. Use a "
            'regressor, or make classes with pd.cut or astype("category").'
        )
    single = estimator.estimator if isinstance(estimator, MultiOutputClassifier) else estimator
    return [Adapter(single, [column], sorted_classes(table.iloc[:, column])) for column in columns]


class _MatchedLoss(torch.nn.Module):
    """Gives a loss its target in the output's shape: [row] less [row, 1] would broadcast."""

    def __init__(self, criterion: Any, **options: Any) -> None:
        super().__init__()
        self.loss = criterion if isinstance(criterion, torch.nn.Module) else criterion(**options)

    def forward(self, output: Any, target: torch.Tensor) -> torch.Tensor:
        if isinstance(output, torch.Tensor) and output.numel() == target.numel():
            target = target.reshape(output.shape).to(output.dtype)
        return self.loss(output, target)


def _places(labels: list[Any], classes: np.ndarray) -> np.ndarray:
    """Each label's place among `classes`, or -1, which equals no prediction."""
    places = {label: place for place, label in enumerate(classes.tolist())}
    return np.array([places.get(label, -1) for label in labels])
