"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from torch import Tensor

from interp import Transformer
from interp.errors import InputError
from interp.files import write_csv
from interp.model.storage import CURVES, SCORES, Record, checksum, write_run
from training import folder as files
from training import measures
from training.config import Config
from training.data import training_batches
from training.learner import Learner, under

CHECKPOINT_SECONDS = 15.0


class DivergedError(InputError):
    """The loss or its gradient stopped being finite."""


class Paused(Exception):
    """`pause_after` seconds have passed, and the checkpoint is written."""


@dataclass
class Run:
    """`details` go in the record, beside the model. Without a folder, nothing is kept."""

    config: Config
    model: Transformer
    details: Record
    folder: Path | None

    def __post_init__(self) -> None:
        self.conditions = self.details["conditions"]
        self.learner = Learner(self.model, self.config.recipe, self.conditions["precision"])
        self.validation = measures.validation_batches(self.config, self.model.suite)
        self.progress = files.Progress()
        self.best: dict[str, Tensor] = {}
        described = self.config.model_dump_json(exclude={"name", "suite", "architecture"})
        described += self.model.suite.model_dump_json() + self.conditions["initial_weights_sha256"]
        self.id = checksum(described.encode())

    def train(self, report: Callable[[int, float], None], pause_after: float = math.inf) -> None:
        """Continue from the checkpoint, if there is one, to the last step."""
        self._restore()
        batches, progress = training_batches(self.config, self.model.suite), self.progress
        saved_at, first = -CHECKPOINT_SECONDS, progress.step
        started, pause_at = time.perf_counter() - progress.seconds, progress.seconds + pause_after

        for progress.step in range(first, self.config.recipe.steps):
            loss = self.learner.backward(batches(progress.step))
            if math.isnan(loss):
                raise self._diverged()
            self._measure()
            # Saved only now, when these weights are known to give a finite loss.
            progress.seconds = time.perf_counter() - started
            pauses = progress.seconds >= pause_at and progress.step > first
            if self.folder and (pauses or progress.seconds - saved_at >= CHECKPOINT_SECONDS):
                best = {f"best/{name}": each for name, each in self.best.items()}
                files.write_checkpoint(self.folder, self.id, self.learner.state() | best, progress)
                saved_at = progress.seconds
            if pauses:
                raise Paused(f"Paused at step {progress.step}. Resume the run in {self.folder}.")
            self.learner.update(progress.step)
            report(progress.step + 1, loss)

        progress.step = self.config.recipe.steps
        if math.isnan(self.learner.backward(batches(progress.step))):
            raise self._diverged()
        self._measure()
        progress.seconds = time.perf_counter() - started
        self.model.zero_grad()
        if self.config.recipe.keep == "best":
            self.model.load_state_dict(self.best)

    def finish(self) -> None:
        """Score the model on the test sample, and write it."""
        if self.folder is None:
            return
        progress, keeps_best = self.progress, self.config.recipe.keep == "best"
        metrics, scores = measures.final_scores(self.model, self.config)
        write_csv(self.folder / SCORES, scores)
        outcome = {
            "step": progress.best_step if keeps_best else progress.step,
            "seconds": round(progress.seconds, 1),
            "metrics": metrics,
        }
        write_run(self.folder, self.model, self.details | outcome)
        (self.folder / files.CHECKPOINT).unlink(missing_ok=True)

    def _measure(self) -> None:
        """Take the snapshot and the curve points that are due at this step."""
        recipe, progress, step = self.config.recipe, self.progress, self.progress.step
        every = self.conditions["snapshot_every"]
        if every and (step % every == 0 or step == recipe.steps):
            self._snapshot(step)
        is_due = step % -(-recipe.steps // recipe.evaluations) == 0 or step == recipe.steps
        if not is_due or (progress.curves and progress.curves[-1]["step"] == step):
            return
        points = measures.curve_points(self.model, self.validation, step)
        progress.curves += points
        if self.folder:
            write_csv(self.folder / CURVES, pd.DataFrame(progress.curves))
        if (
            recipe.keep == "best"
            and (score := measures.selection_score(points)) > progress.best_score
        ):
            progress.best_step, progress.best_score = step, score
            self.best = {name: each.clone() for name, each in self.model.state_dict().items()}

    def _snapshot(self, step: int) -> Path:
        assert self.folder is not None
        place = self.folder / files.SNAPSHOTS / f"step-{step:06d}"
        write_run(place, self.model, self.details | {"step": step})
        return place

    def _restore(self) -> bool:
        checkpoint = files.read_checkpoint(self.folder, self.id) if self.folder else None
        if checkpoint:
            state, self.progress = checkpoint
            self.learner.restore(state)
            self.best = under("best/", state)
        return bool(checkpoint)

    def _diverged(self) -> DivergedError:
        message = (
            f"The loss is not finite at step {self.progress.step}. "
            "Lower the learning rate, and train into another folder."
        )
        if self._restore():
            newest = max(self._snapshot(self.progress.step).parent.glob("step-*"))
            message += f" The last good weights that were kept are in {newest}."
        return DivergedError(message)
