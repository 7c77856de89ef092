"""An experiment is one decorated function."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from interp.errors import InputError
from interp.files import PathLike
from interp.model import Transformer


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

    def run(self, model: Transformer, seed: int) -> dict[str, Any]:
        """Its results, by name."""
        results = self.function(model, **_seed_argument(self.function, seed))
        return dict(results) if isinstance(results, Mapping) else {self.name: results}


def experiment(function: Callable[..., Any]) -> Experiment:
    """Mark a function of `model`, and of `seed` if it has one, as an experiment.

    It returns a table, a figure, an attention view or some text, or a dict of those by name.
    Its docstring becomes the title and the text of its section.
    """
    try:
        inspect.signature(function).bind("model", **_seed_argument(function, 0))
    except (TypeError, ValueError):
        raise InputError(
            "Put @interp.experiment on a function of (model) or (model, seed)."
        ) from None
    return Experiment(function)


def find_experiments(path: PathLike) -> list[Experiment]:
    """Run a Python file, and return the experiments that it defines."""
    path = Path(path).expanduser().resolve()
    name = f"sortlens_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file. Pass the file that holds the experiment.")
    # Like a script, it may import the files beside it, now or when an experiment runs.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    found = [each for each in vars(module).values() if isinstance(each, Experiment)]
    own = [each for each in dict.fromkeys(found) if each.function.__module__ == name]
    if not own:
        raise InputError(f"{path} defines no experiment. Put @interp.experiment on a function.")
    return own


def _seed_argument(function: Callable[..., Any], seed: int) -> dict[str, int]:
    return {"seed": seed} if "seed" in inspect.signature(function).parameters else {}
