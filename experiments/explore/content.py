"""What the live page shows, worked out by the library."""

import html
import json
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd
import torch

import interp
from interp.analyses.explain.explanation import Explanation
from interp.analyses.explain.mistakes import describe_step, due_places
from interp.views.pages.lists import ListsView, answer_lines, split_answers
from interp.views.pages.step import draw_step

SAMPLE_LISTS, SAMPLE_LENGTH = 30, 10
SEARCH_LENGTH, SEARCHES = 8, 60
LONGEST_FOR_CIRCUITSVIS = 50  # its memory grows with the square of the length


@dataclass(frozen=True)
class LoadedModel:
    """A model of one tab's own, and a fixed sample to score it on."""

    name: str
    model: interp.Transformer

    def __post_init__(self) -> None:
        for task in self.model.suite.tasks:
            if not task.has_rule:
                raise interp.InputError(
                    f"The task {task.name!r} is a function, and none of that name is registered. "
                    "Name its file first, as in: sortlens --import my_task.py explore ..."
                )

    @property
    def sample_length(self) -> int:
        return min(SAMPLE_LENGTH, self.model.suite.max_length)

    @property
    def trained_lengths(self) -> tuple[int, int]:
        """The shortest and the longest. Where nothing recorded them, any."""
        history = self.model.history
        shortest = min((run.recipe.get("lengths", [1])[0] for run in history), default=1)
        return shortest, max((run.longest for run in history), default=self.model.suite.max_length)

    @cached_property
    def sample(self) -> interp.Batch:
        return self.model.suite.sample(SAMPLE_LISTS, self.sample_length)

    @cached_property
    def intact(self) -> pd.DataFrame:
        return interp.evaluate(self.model, self.sample, "free")


@dataclass(frozen=True)
class AblatedModel:
    """The model with the parts in `off` ablated."""

    loaded: LoadedModel
    off: list[str]
    method: str

    @cached_property
    def ablation(self) -> AbstractContextManager[None]:
        """One for all that is shown, so that a mean is measured once."""
        reference = self.loaded.sample if self.method == "mean" else None
        if not self.off:
            return nullcontext()
        return interp.ablate(self.loaded.model, self.off, self.method, reference=reference)

    def accuracy(self) -> str:
        """Whole answers that are right, by task."""
        scores = {"intact": self.loaded.intact}
        with self.ablation:
            scores["now"] = interp.evaluate(self.loaded.model, self.loaded.sample, "free")
        shares = {
            name: table.groupby("task", sort=False)["exact"].mean()
            for name, table in scores.items()
        }
        by_task = pd.DataFrame(shares).T.rename_axis(columns=None)
        return by_task.to_html(float_format="{:.0%}".format, border=0, table_id="accuracy")

    def smallest_failure(self, task: str) -> tuple[interp.Batch | None, str]:
        shortest, longest = self.loaded.trained_lengths
        length = min(max(SEARCH_LENGTH, shortest), longest)
        with self.ablation:
            found = interp.find_failures(
                self.loaded.model, length, task, climbs=SEARCHES, shortest=shortest, progress=False
            )
        outcome = f"{found.broken} of {found.climbs} searches under {task} ended in a wrong answer"
        if not found:
            return None, f"{outcome}. That is no proof that the model is always right."
        return found[0], f"{outcome}. This is their smallest list of a length seen in training."


class Answer:
    """What a model writes for one list. A *place* counts its tokens from the prompt's end."""

    def __init__(self, ablated: AblatedModel, row: interp.Batch) -> None:
        self.ablated, self.row, self.model = ablated, row, ablated.loaded.model
        with ablated.ablation, torch.no_grad():
            (self.tokens,) = self.model.generate(row)
            _, self.cache = self.model.run_with_cache(
                self.tokens[None], names_filter=lambda name: name.endswith("hook_pattern")
            )
        self.wanted, self.written = split_answers(row, self.tokens)
        self.due = due_places(self.wanted, self.written)
        pairs = enumerate(zip(self.written, self.due, strict=True))
        self.mistakes = [place for place, (token, due) in pairs if token != self.wanted[due]]
        self.first_item = 1 if row.suite.task_tokens else 0

    def lines(self, controls: Sequence[str]) -> str:
        """With a control over each token that the model wrote."""
        *others, written = answer_lines(self.row, self.tokens, whole=True)
        lines = [*others, replace(written, controls=controls)]
        return ListsView(self.model.suite, [("", lines)]).html()

    def sentence(self, place: int) -> str:
        due = self.due[place]
        sentence = describe_step(self.model.suite.vocab, self.wanted, due, self.written[place])
        if place not in self.mistakes and any(slip < place for slip in self.mistakes):
            sentence = sentence.replace("which is right", "which rightly follows from its slip")
        step = due - self.first_item
        with suppress(interp.InputError):  # a task that is a function has no keys
            if 0 < step < self.row.answer_lengths[0]:
                sentence += f" Here {self.row.deciding_keys()['decided_by'][step]} decides."
        return sentence

    def drawing(self, place: int) -> str:
        pos = self.model.suite.vocab.prompt_size(int(self.row.lengths[0])) + place
        patterns = list(self.cache.values())
        attention = {
            f"L{layer}H{head}": patterns[layer][0, head, pos - 1, :pos].cpu().numpy()
            for layer, n_heads in enumerate(self.model.cfg.heads)
            for head in range(n_heads)
        }
        tokens, wanted = self.tokens[: pos + 1].tolist(), self.wanted[self.due[place]]
        return draw_step(self.model.suite, tokens, wanted, attention, self.ablated.off)

    def explained_step(self, place: int) -> int:
        """`explain` feeds in the right answer, which is the model's own only up to a mistake."""
        return min([place, *self.mistakes]) - self.first_item

    def explanation(self, place: int) -> Explanation:
        with self.ablated.ablation:
            return interp.explain(self.model, self.row, step=self.explained_step(place))

    def heads(self) -> interp.AttentionView:
        with self.ablated.ablation:
            return interp.view_attention(self.model, self.row, mode="free")

    def code(self, place: int) -> str:
        loaded, off = self.ablated.loaded, self.ablated.off
        setup = [*_import_lines(), "", f"model = interp.load({loaded.name!r})"]
        setup.append(f"text = {self.row.texts[0]!r}")
        setup.append(f"sample = model.suite.sample({SAMPLE_LISTS}, {loaded.sample_length})")
        body = [
            "print(model.generate(text))",
            "print(interp.evaluate(model, sample, 'free').groupby('task')['exact'].mean())",
            f"print(interp.explain(model, text, step={self.explained_step(place)}))",
            "interp.view_attention(model, text, mode='free').save('heads.html')",
        ]
        if off:
            mean = ", 'mean', reference=sample" if self.ablated.method == "mean" else ""
            setup.append(f"with interp.ablate(model, {off!r}{mean}):")
            body = [f"    {line}" for line in body]
        return "\n".join(setup + body)


def as_text(text: str, kind: str) -> str:
    return f'<p class="{kind}" role="status">{html.escape(text)}</p>'


def _import_lines() -> list[str]:
    """With the files that `sortlens --import` ran, which register the user's tasks."""
    files = json.loads(os.environ.get("SORTLENS_IMPORTS", "[]"))
    lines = ["import runpy", "import sys", "import interp", ""] if files else ["import interp"]
    for file in files:
        lines += [f"sys.path.append({str(Path(file).parent)!r})", f"runpy.run_path({file!r})"]
    return lines
