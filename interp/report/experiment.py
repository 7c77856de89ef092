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
from interp.model.transformer import Transformer
from interp.runs.collection import Runs

_INPUTS = ("model", "runs", "seed")


@dataclass(frozen=True)
class Experiment:
    """A function that `interp.experiment` has marked. Calling it calls the function.

    Attributes:
        function: That function.
    """

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def name(self) -> str:
        """The function's name, which its folder in a report gets."""
        return self.function.__name__

    @property
    def paragraphs(self) -> list[str]:
        """The docstring. Its first paragraph is the title."""
        text = inspect.getdoc(self.function) or self.name.replace("_", " ").capitalize()
        return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]

    @property
    def needs(self) -> list[str]:
        """Which of "model", "runs", "seed" and "full" the function is given."""
        parameters = inspect.signature(self.function).parameters
        # A `full` with a default is the function's own business.
        takes_full = "full" in parameters and parameters["full"].default is inspect.Parameter.empty
        names = [name for name in _INPUTS if name in parameters]
        return [*names, "full"] if takes_full else names

    def run(
        self, model: Transformer | None, runs: Runs | None, seed: int, full: bool = False
    ) -> dict[str, Any]:
        """Call the function with what it needs.

        Args:
            model: The function gets a copy of it.
            runs: The recorded runs.
            seed: For the function's samples.
            full: Whether to run its slow parts too.

        Returns:
            Its results, by name.

        Raises:
            InputError: If the model is under hooks or interventions, which a copy would lose.
        """
        if model is not None and "model" in self.needs:
            check_unhooked(model)
        inputs = {"model": model and model.copy(), "runs": runs, "seed": seed, "full": full}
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
    """Mark a function as an experiment, which `write_report` makes a section of.

    Args:
        function: Takes any of `model`, `runs`, `seed` and `full`, by name. Its docstring becomes
            the title and the text of its section. It returns a table, a number, a figure, a view,
            a verdict or text, or a dict of those by name. In that dict, text named "finding" opens
            the section, text named "source" says where the numbers come from, and another dict
            folds away. What follows a line break in a name is a caption. A pair (figure, table)
            is a figure that links to the table of what it draws.

    Returns:
        The experiment, which can still be called like the function.

    Raises:
        InputError: If the function needs any other argument.
    """
    try:
        inspect.signature(function).bind(**dict.fromkeys(Experiment(function).needs))
    except (TypeError, ValueError):
        raise InputError(
            "Put @interp.experiment on a function whose arguments are named model, runs or "
            "seed, or full."
        ) from None
    return Experiment(function)


def find_experiments(path: PathLike) -> list[Experiment]:
    """Run a Python file, and find the experiments that it defines.

    Args:
        path: The file. Like a script, it may import the files beside it.

    Returns:
        Its experiments in their order, without those that it only imports.

    Raises:
        InputError: If it is no Python file, or defines none.
    """
    module = import_file(path)
    marked = dict.fromkeys(
        value for value in vars(module).values() if isinstance(value, Experiment)
    )
    defined = [value for value in marked if value.function.__module__ == module.__name__]
    if not defined:
        raise InputError(f"{path} defines no experiment. Put @interp.experiment on a function.")
    return defined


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
