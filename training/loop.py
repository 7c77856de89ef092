"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
from torch import Tensor

from interp import Transformer
from interp.errors import InputError
from interp.files import read_bytes, write_csv
from interp.runs import checkpoints
from interp.runs.folders import CHECKPOINT, CURVES, SCORES, SNAPSHOTS
from interp.runs.records import Record, read_weights, table_checksum
from interp.runs.snapshots import is_snapshot_due
from interp.runs.storage import write_run
from interp.seeds import stream
from training import measures
from training.config import Config
from training.data import training_batches, with_hard_rows
from training.learner import make_learner
from training.replay import ReplayBuffer
from training.resuming import random_state, set_random_state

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
        recipe, precision = self.config.recipe, self.conditions["precision"]
        self.learner = make_learner(self.model, recipe, precision, self.config.seed)
        self.validation = measures.validation_batches(self.config, self.model)
        self.batches = training_batches(self.config, self.model.suite)
        self.replay = ReplayBuffer(self.config, self.model)
        self.progress = checkpoints.Progress()
        self.best: dict[str, Tensor] = {}
        # What the record gains when the last step is done.
        self.outcome: Record = {}
        self.id = self.conditions["run_id"]
        self.has_hooks = bool(self.conditions["hooked"] or self.conditions["gradient_hooks"])

    def train(self, report: Callable[[int, float], None], pause_after: float = math.inf) -> None:
        """Continue from any checkpoint to the last step, and write the weights."""
        if self._restore() and self.has_hooks:
            self._take_up_hooks()
        progress = self.progress
        if self.folder:
            write_run(self.folder, self.model, self.details, weights=False)
        first_step = progress.step
        started = time.perf_counter() - progress.seconds
        # Both count seconds of training, as `progress.seconds` does.
        saved_at = -CHECKPOINT_SECONDS
        pause_at = progress.seconds + pause_after

        for progress.step in range(first_step, self.config.recipe.steps):
            self.replay.search_if_due(progress.step)
            if self.folder and self.has_hooks:
                progress.random_state = random_state()
            loss = self._backward()
            # Saved only now, when these weights are known to give a finite loss.
            progress.seconds, progress.loss = time.perf_counter() - started, loss
            pauses = progress.seconds >= pause_at and progress.step > first_step
            if self.folder and (pauses or progress.seconds - saved_at >= CHECKPOINT_SECONDS):
                self._write_checkpoint(self.folder)
                saved_at = progress.seconds
            self._measure()  # after the checkpoint, so that a resumed run repeats its draws too
            if pauses:
                raise Paused(f"Paused at step {progress.step}. Resume the run in {self.folder}.")
            self.learner.update(progress.step)
            report(progress.step + 1, loss)

        progress.step = self.config.recipe.steps
        self._backward()  # only to see that the last update left the loss finite
        self._measure()
        progress.seconds = time.perf_counter() - started
        self.model.zero_grad()
        if self.config.recipe.keep == "best":
            self.model.load_state_dict(self.best)
        self._write_trained()

    def restore_trained(self, record: Record) -> None:
        """Take up a run whose weights are written, and whose scoring did not end."""
        assert self.folder is not None
        self.model.load_state_dict(safetensors.torch.load(read_weights(self.folder, record)))
        self.model.eval()
        self.outcome = {key: record[key] for key in ("step", "seconds", "tables_sha256")}

    def score(self) -> None:
        """Score the model on the test sample, which finishes the run."""
        if self.folder is None:
            return
        try:
            metrics, scores = measures.final_scores(self.model, self.config)
        except Exception as error:
            error.add_note(
                f"The trained model is in {self.folder}. Resume the run to score it, with lower "
                "test_rows and decoded_rows if memory ran out."
            )
            raise
        self.outcome["tables_sha256"][SCORES] = _write_table(self.folder / SCORES, scores)
        record = self.details | self.outcome | {"metrics": metrics}
        write_run(self.folder, self.model, record)
        (self.folder / CHECKPOINT).unlink(missing_ok=True)

    def _loss(self) -> float:
        """The loss at this step, which leaves its gradients on the weights."""
        step = self.progress.step
        batch, recipe = self.batches(step), self.config.recipe
        if recipe.hard_fraction:
            rng = stream(self.config.seed, "hard rows", step)
            batch = with_hard_rows(self.model, batch, recipe, rng)
        return self.learner.backward(batch, self.replay.batch(step))

    def _backward(self) -> float:
        loss = self._loss()
        if math.isnan(loss):
            raise self._diverged()
        return loss

    def _write_checkpoint(self, folder: Path) -> None:
        self.progress.gradient_norms = self.learner.gradient_norms()
        state = self.learner.state()
        state |= {f"best/{name}": weight for name, weight in self.best.items()}
        state |= {f"own/{name}": array for name, array in self.replay.state().items()}
        checkpoints.write_checkpoint(folder, self.id, state, self.progress)

    def _write_trained(self) -> None:
        if self.folder is None:
            return
        progress, keeps_best = self.progress, self.config.recipe.keep == "best"
        curves = _write_table(self.folder / CURVES, pd.DataFrame(progress.curves))
        self.outcome = {
            "step": progress.best_step if keeps_best else progress.step,
            "seconds": round(progress.seconds, 1),
            "tables_sha256": {CURVES: curves},
        }
        write_run(self.folder, self.model, self.details | self.outcome)

    def _take_up_hooks(self) -> None:
        """Check the hooks against the checkpoint, and give them the random state that they had.

        A record cannot say what a user's hook computes, but the loss and the gradients show it.
        """
        progress = self.progress
        if progress.random_state:
            set_random_state(progress.random_state)
            self._check_same_step(self._loss())
            set_random_state(progress.random_state)
        elif (loss := self._loss()) == self._loss():  # without that state, noise cannot be compared
            self._check_same_step(loss)

    def _check_same_step(self, loss: float) -> None:
        progress, norms = self.progress, self.progress.gradient_norms
        # Room for another processor's rounding.
        is_coarse = self.conditions["precision"] == "bfloat16"
        loss_tolerance, tolerance = (5e-3, 5e-2) if is_coarse else (1e-5, 1e-3)
        if progress.loss is not None and not math.isclose(
            loss, progress.loss, rel_tol=loss_tolerance
        ):
            difference = f"a loss of {loss:.6g} in place of {progress.loss:.6g}"
        elif norms and not np.allclose(self.learner.gradient_norms(), norms, tolerance, 1e-6):
            difference = "other gradients"
        else:
            return
        raise InputError(
            f"The hooks are not those that this run had: at step {progress.step} they give "
            f"{difference}. Attach the same ones, or choose another folder. Hooks that add noise "
            "must draw from the global generator of torch, NumPy or Python."
        )

    def _measure(self) -> None:
        """Take the snapshot and the curve points that are due at this step."""
        recipe, progress, step = self.config.recipe, self.progress, self.progress.step
        if is_snapshot_due(self.conditions["snapshot_every"], step, recipe.steps):
            self._snapshot(step)
        steps_per_point = math.ceil(recipe.steps / recipe.evaluations)
        if step % steps_per_point and step < recipe.steps:
            return
        points = measures.curve_points(self.model, self.validation, step)
        progress.curves += points
        if self.folder:
            write_csv(self.folder / CURVES, pd.DataFrame(progress.curves))
        if recipe.keep == "best" and progress.step:  # never the weights that it began with
            self._keep_if_best(points)

    def _keep_if_best(self, points: list[dict[str, Any]]) -> None:
        progress, has_labels = self.progress, self.model.architecture.has_labels
        score = measures.selection_score(points, has_labels)
        best_points = [point for point in progress.curves if point["step"] == progress.best_step]
        if not self.best or score > measures.selection_score(best_points, has_labels):
            progress.best_step = progress.step
            self.best = {name: weight.clone() for name, weight in self.model.state_dict().items()}

    def _snapshot(self, step: int) -> Path:
        assert self.folder is not None
        place = self.folder / SNAPSHOTS / f"step-{step:06d}"
        write_run(place, self.model, self.details | {"step": step})
        return place

    def _restore(self) -> bool:
        checkpoint = checkpoints.read_checkpoint(self.folder, self.id) if self.folder else None
        if checkpoint:
            state, self.progress = checkpoint
            self.learner.restore(state)
            self.replay.restore(checkpoints.with_prefix("own/", state))
            self.best = checkpoints.with_prefix("best/", state)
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


def _write_table(path: Path, table: pd.DataFrame) -> str:
    """Write a table, and return its checksum."""
    return table_checksum(read_bytes(write_csv(path, table)))
