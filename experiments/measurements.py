"""The cache of slow measurements, in artifacts/measurements, which spares a report from them.

NAME.csv has the lines of each `subject`, such as a model. NAME.json has what each subject's lines
were made from: the arguments of the measuring function, with a checksum for a model's weights.
"""

import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

import interp
from interp.digests import digest
from interp.errors import check_choices
from interp.files import write_files
from interp.runs.fingerprints import weight_bytes
from interp.runs.folders import ARTIFACTS
from training import Config

FOLDER = ARTIFACTS / "measurements"
RECOMPUTED = "The numbers were computed from the stored weights for this report."
MEASUREMENTS: dict[str, "Measurement"] = {}

Arguments = dict[str, Any]
Subjects = Callable[[], Mapping[str, Arguments]]
Measure = Callable[..., pd.DataFrame]


@dataclass(frozen=True)
class Measurement:
    """A slow function that returns a table, cached on disk by its arguments.

    Attributes:
        name: Of its files, and for `sortlens measure`.
        measure: The function. Give it its seed, sizes and settings as arguments with defaults, so
            that a change to one is noticed. One that trains gets a `folder` for its runs.
        subjects: Gives the arguments of each call that is stored, by a name for that call.
        depends_on: Gives whatever else decides the lines, from a call's arguments.
    """

    name: str
    measure: Measure
    subjects: Subjects
    depends_on: Callable[[Arguments], Arguments] = lambda _: {}

    @property
    def source(self) -> str:
        """A sentence for the report, on where stored lines come from."""
        return f"The numbers are read from a file, which sortlens measure {self.name} writes."

    def read(self, *args: Any, **kwargs: Any) -> pd.DataFrame | None:
        """The stored result of `measure(*args, **kwargs)`, if there is one."""
        wanted = self._made_from(*args, **kwargs)
        for subject, made_from in self._index().items():
            if made_from == wanted:
                return self.table().loc[[subject]].reset_index(drop=True)
        return None

    def read_or_measure(self, *args: Any, afresh: bool, **kwargs: Any) -> tuple[pd.DataFrame, str]:
        """The result of `measure(*args, **kwargs)`, and a sentence on where it came from."""
        lines = None if afresh else self.read(*args, **kwargs)
        if lines is None:
            return self.measure(*args, **kwargs), RECOMPUTED
        return lines, f"{self.source} --full computes them again."

    def table(self) -> pd.DataFrame:
        """All the stored lines, indexed by their subject."""
        return pd.read_csv(self._file(".csv"), index_col="subject")

    def stale(self) -> list[str]:
        """The subjects that have no lines, or lines that were made from something else."""
        index = self._index()
        return [
            subject
            for subject, arguments in self.subjects().items()
            if index.get(subject) != self._made_from(**arguments)
        ]

    def update(self, folder: Path, only: Sequence[str] = ()) -> None:
        """Measure the subjects again, or `only` some. Each is stored as soon as it is done."""
        subjects = self.subjects()
        trains = "folder" in inspect.signature(self.measure).parameters
        for subject in check_choices("subject", only or subjects, subjects):
            extra = {"folder": folder} if trains else {}
            self._store(subject, self.measure(**subjects[subject], **extra), subjects)

    def _store(self, subject: str, lines: pd.DataFrame, subjects: Mapping[str, Arguments]) -> None:
        """The other subjects' lines stay, unless they are no longer among `subjects`."""
        index = self._index()
        tables = {}
        if index:  # read as text, so that no digit of theirs changes
            text = pd.read_csv(self._file(".csv"), index_col="subject", dtype=str, na_filter=False)
            tables = {name: text.loc[[name]] for name in index}
        index[subject], tables[subject] = self._made_from(**subjects[subject]), lines
        kept = [name for name in subjects if name in index]
        table = pd.concat({name: tables[name] for name in kept}, names=["subject"]).droplevel(1)
        entries = ",\n".join(f" {json.dumps(name)}: {json.dumps(index[name])}" for name in kept)
        write_files(
            {
                self._file(".csv"): table.to_csv(lineterminator="\n"),
                self._file(".json"): f"{{\n{entries}\n}}\n",
            }
        )

    def _made_from(self, *args: Any, **kwargs: Any) -> Arguments:
        bound = inspect.signature(self.measure).bind_partial(*args, **kwargs)
        bound.apply_defaults()
        inputs = bound.arguments | self.depends_on(bound.arguments)
        return json.loads(json.dumps(inputs, default=describe))

    def _index(self) -> dict[str, Arguments]:
        file = self._file(".json")
        return json.loads(file.read_bytes()) if file.exists() else {}

    def _file(self, suffix: str) -> Path:
        return FOLDER / f"{self.name}{suffix}"


def measurement(name: str, subjects: Subjects, **options: Any) -> Callable[[Measure], Measurement]:
    """Make a function a `Measurement`, and list it in `MEASUREMENTS`."""
    return lambda slow: MEASUREMENTS.setdefault(name, Measurement(name, slow, subjects, **options))


def shipped(*names: str) -> Subjects:
    """Shipped models, as the `subjects` of a function whose first argument is `model`."""
    return lambda: {name: {"model": interp.load(name)} for name in names}


@functools.singledispatch
def describe(argument: object) -> Arguments:
    """What stands for an argument that JSON cannot hold."""
    raise TypeError(f"Register a way to describe a {type(argument).__name__}.")


@describe.register
def _model(model: interp.Transformer) -> Arguments:
    """A setting such as `length_scaling` changes the logits, and no weight."""
    architecture = model.architecture.model_dump(mode="json", exclude_defaults=True)
    return {"weights": digest(weight_bytes(model), size=16), **architecture}


@describe.register
def _training(config: Config) -> Arguments:
    """Without defaults, so that a new option, which is off by default, outdates nothing."""
    return config.model_dump(mode="json", exclude_defaults=True)
