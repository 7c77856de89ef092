"""An experiment is one decorated function."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from interp.errors import InputError
from interp.files import PathLike, as_path
from interp.lab.runs import Runs
from interp.model import Transformer

_INPUTS = ("model", "runs", "seed")


@dataclass(frozen=True)
class Experiment:
    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def paragraphs(self) -> list[str]:
        """The docstring. Its first paragraph is the title."""
        text = inspect.getdoc(self.function) or self.name.replace("_", " ").capitalize()
        return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]

    @property
    def needs(self) -> list[str]:
        return [name for name in _INPUTS if name in inspect.signature(self.function).parameters]

    def run(self, model: Transformer | None, runs: Runs | None, seed: int) -> dict[str, Any]:
        """Its results, by name. It gets its own copy of the model, which must have no hooks."""
        if model is not None and "model" in self.needs:
            check_unhooked(model)
        inputs = {"model": model and model.copy(), "runs": runs, "seed": seed}
        results = self.function(**{name: inputs[name] for name in self.needs})
        return dict(results) if isinstance(results, Mapping) else {self.name: results}


def check_unhooked(model: Transformer) -> None:
    """A copy has no hooks, so its results would pass for those of the hooked model."""
    if model.intervention != "none":
        raise InputError(
            f"Experiments get a copy of the model, which would lose {model.intervention}. "
            "Intervene inside the experiment, or pass model.copy() to measure it without."
        )


def experiment(function: Callable[..., Any]) -> Experiment:
    """Mark a function as an experiment. It takes any of `model`, `runs` and `seed`, by name.

    It returns a table, a number, a figure, an attention view, a verdict or text, or a dict of those
    by name. Its docstring becomes the title and the text of its section.
    """
    try:
        inspect.signature(function).bind(**dict.fromkeys(Experiment(function).needs))
    except (TypeError, ValueError):
        raise InputError(
            "Put @interp.experiment on a function whose arguments are named model, runs or seed."
        ) from None
    return Experiment(function)


def find_experiments(path: PathLike) -> list[Experiment]:
    """Run a Python file, and return the experiments that it defines."""
    module = import_file(path)
    found = [each for each in vars(module).values() if isinstance(each, Experiment)]
    own = [each for each in dict.fromkeys(found) if each.function.__module__ == module.__name__]
    if not own:
        raise InputError(f"{path} defines no experiment. Put @interp.experiment on a function.")
    return own


def import_file(path: PathLike) -> ModuleType:
    path = as_path(path).resolve()
    name = f"sortlens_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file. Pass one that ends in .py.")
    # Like a script, it may import the files beside it, now or when an experiment runs.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # The command line has imported these two already, before that folder was on the path.
    for package in filter(None, map(sys.modules.get, ["experiments", "training"])):
        if isinstance(getattr(package, "__path__", None), list):
            package.__path__ = pkgutil.extend_path(package.__path__, package.__name__)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
