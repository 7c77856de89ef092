"""Section 3.2: what depth and heads do for accuracy."""

from collections.abc import Iterator, Sequence

import pandas as pd

import interp
from experiments.paper.claims import Effect, Numbers, Shown, claim
from experiments.paper.sections import RECORDED, Panel, section
from experiments.paper.study import MissingRun, SeedRuns, Study
from experiments.presenting import accuracy, over_seeds, percent, pick, points
from training.presets import TABLE_S3, six_task_name

_TRAINING_LENGTHS = (5, 25)
_HEAD_COUNTS = (2, 3, 4, 6)
_SORTS = {"sort": "two layers", "sort-2": "one layer, two heads", "sort-1": "one layer, one head"}
_BANDS = "Bands are standard errors over seeds."


@claim(
    "4",
    "One layer solves copy and reverse. Sorting needs two, and one layer fails mid-sequence.",
    reported="One layer gets the ends of a sorted answer right, but not its middle (Fig 3A, "
    "Table S2).",
    of="the mean",
    rule=[
        "(copy >= 0.98) & (reverse >= 0.98)",
        "sort_1_1 >= 0.98",
        "sort_1 < 0.95",
        "sort_2 < 0.95",
        "middle < first - 0.05",
    ],
    finding="One layer gets {copy} of item features right in copy and {reverse} in reverse, but in "
    "sort_shape only {sort_1} with one head and {sort_2} with two, where two layers get "
    "{sort_1_1}.",
    shown={
        "copy": Shown("copy, one layer", accuracy, "99.03%"),
        "reverse": Shown("reverse, one layer", accuracy, "99.75%"),
        "sort_1_1": Shown("sort_shape, two layers", accuracy, "99.60%"),
        "sort_2": Shown("one layer, two heads", accuracy, "91.01%"),
        "sort_1": Shown("one layer, one head", accuracy, "76.49%"),
        "first": Shown("The same, on the first item", accuracy, "high"),
        "middle": Shown("and on the 11th to 20th", accuracy, "low"),
    },
    effects=[
        Effect("two layers' lead over one head", "sort_1_1 - sort_1", points, 0.2311),
        Effect("two layers' lead over two heads", "sort_1_1 - sort_2", points, 0.0859),
        Effect("the first item's lead over the middle", "first - middle", points),
    ],
)
def sorting_needs_two_layers(runs: SeedRuns) -> Numbers:
    """Teacher-forced item accuracy on lengths 26 to 50. Names give the heads in each layer."""
    return {
        "copy": runs.accuracy("copy"),
        "reverse": runs.accuracy("reverse"),
        "sort_1_1": runs.accuracy("sort"),
        "sort_1": runs.accuracy("sort-1"),
        "sort_2": runs.accuracy("sort-2"),
        "first": runs.accuracy_at("sort-1", "item_accuracy", "step", range(1), lengths="longer"),
        "middle": runs.accuracy_at(
            "sort-1", "item_accuracy", "step", range(10, 20), lengths="longer"
        ),
    }


@section(sorting_needs_two_layers, source=RECORDED)
def depth(study: Study) -> Iterator[Panel]:
    """One layer or two

    Each model here learns a single task. The one-layer models are wider, so that all have about as
    many parameters.
    """
    scores = pick(study.scores, name=list(_SORTS), mode="teacher")
    scores = scores.assign(model=scores["name"].map(_SORTS))
    yield _by_step("Fig 3A, by place", "sort_shape, teacher-forced", scores, "model")
    yield _by_length("Fig 3A, by length", "sort_shape, teacher-forced", scores, "model")


@claim(
    "5",
    "One head a layer cannot learn six tasks, and more heads help most in the second layer.",
    reported="[1,1] and [n,1] are worst, and [1,n] is comparable with [n,n] (Fig 3B).",
    of="the mean",
    rule=["one_one < 0.9", "second_lead > 0", "abs(both_lead) <= 0.02"],
    finding="One head a layer gets {one_one} of item features right under rollout, extra heads "
    "gain {second_lead} more in the second layer than in the first, and having them in both "
    "changes that by {both_lead}.",
    shown={
        "one_one": Shown("Item accuracy with one head a layer", percent, "lowest"),
        "second_lead": Shown("Extra heads in the second layer, against the first", points, "more"),
        "both_lead": Shown("in both layers, against the second", points, "about 0"),
    },
    effects=[Effect("the second layer's lead", "second_lead", points)],
    remark="Differences are taken within a seed, so they leave out a seed that only one of two "
    "models has.",
)
def heads_belong_in_layer_1(runs: SeedRuns) -> Numbers:
    """Item accuracy under rollout on lengths 26 to 50, by the heads in each layer.

    second_lead is [1,n] less [n,1], and both_lead is [n,n] less [1,n]. Each is a mean over the
    values of n that have been run, and is followed by their count.
    """

    def score(first: int, second: int) -> float:
        return runs.accuracy(six_task_name((first, second)), mode="rollout")

    second = pd.Series([score(1, n) - score(n, 1) for n in _HEAD_COUNTS]).dropna()
    both = pd.Series([score(n, n) - score(1, n) for n in _HEAD_COUNTS]).dropna()
    numbers = {"one_one": score(1, 1)}
    for name, leads in {"second_lead": second, "both_lead": both}.items():
        numbers |= {name: leads.mean(), f"{name}_count": len(leads) or float("nan")}
    return numbers


@section(heads_belong_in_layer_1, source=RECORDED)
def head_placement(study: Study) -> Iterator[Panel]:
    """Where the heads go

    These models learn all six tasks. [1,4] has one head in its first layer and four in its second.
    More heads divide the same width, so every model has as many parameters.
    """
    final = pick(study.metrics, name=list(TABLE_S3), lengths="longer", mode="rollout", task="all")
    heads = [TABLE_S3[name]["architecture"]["heads"] for name in final["name"]]
    final = final.assign(
        heads=[f"[{first},{second}]" for first, second in heads],
        placement=[_placement(*counts) for counts in heads],
    )
    compared = final[[_is_compared(final, *run) for run in zip(heads, final["seed"], strict=True)]]
    for name, subject, lines in [
        ("Fig 3B", "the runs that claim 5 compares", compared),
        ("Fig 3B, every seed", "every run", final),
    ]:
        if lines.empty:
            continue
        summary = over_seeds(lines, ["placement", "heads"], ["item_accuracy"])
        summary = summary.sort_values(["placement", "heads"], ignore_index=True)
        caption = f"Item accuracy under rollout on lengths 26 to 50, in {subject}."
        figure = interp.plot_summary(summary, "heads", "placement", xlabel="heads in each layer")
        yield Panel(name, f"{caption} Lines are standard errors over seeds.", figure, summary)


def _is_compared(final: pd.DataFrame, heads: Sequence[int], seed: int) -> bool:
    """Claim 5 sets [1,n] against [n,1] and [n,n] of the same seed."""
    n = max(heads)
    names = set(pick(final, seed=seed)["name"])
    has_rival = not names.isdisjoint(map(six_task_name, [(n, 1), (n, n)]))
    return six_task_name((1, n)) in names and has_rival


def _placement(first: int, second: int) -> str:
    if first == second:
        return "as many in each layer"
    return "more in the first" if first > second else "more in the second"


@claim(
    "6",
    "Errors on long sequences are mild.",
    reported="Fewer whole answers are right as they grow longer, but most stay within 5% of right "
    "(Figs 3A2, 3C2).",
    of="the mean",
    rule=["six_task >= 0.9", "sort >= 0.9"],
    finding="At lengths 41 to 50, {six_task} of the six-task model's answers have at least 95% of "
    "their item features right.",
    shown={
        "six_task": Shown("Answers at least 95% right, six tasks", percent, "high"),
        "sort": Shown("sort_shape alone", percent, "high"),
    },
    effects=[
        Effect("the share over a half, six tasks", "six_task - 0.5", points),
        Effect("the share over a half, sort_shape", "sort - 0.5", points),
    ],
)
def errors_are_mild(runs: SeedRuns) -> Numbers:
    """The share of teacher-forced answers of lengths 41 to 50 whose items are 95% right or more."""
    return {
        "six_task": runs.accuracy_at("six-task", "items_95", "length", range(41, 51)),
        "sort": runs.accuracy_at("sort", "items_95", "length", range(41, 51)),
    }


@claim(
    "20",
    "The end of the answer is predicted perfectly under teacher forcing, and less well in rollout.",
    reported="Under rollout it falls mainly beyond length 25 (Figs S1C, S1D).",
    of="the mean",
    rule=["teacher >= 0.999", "rollout < teacher"],
    finding="The model predicts the end of the answer {teacher} of the time under teacher forcing, "
    "and {rollout} under rollout.",
    shown={
        "teacher": Shown("EOS accuracy under teacher forcing", accuracy, "100%"),
        "rollout": Shown("under rollout", accuracy, "lower"),
        "teacher_strict": Shown(
            "If the model may also write another item: teacher forcing", accuracy
        ),
        "rollout_strict": Shown("rollout", accuracy),
    },
    effects=[
        Effect(
            "the fall under rollout at the longest lengths",
            "teacher_longest - rollout_longest",
            points,
            0.08,
        )
    ],
    remark="The paper's curves fall to between 62% and 92% at length 50. Its size here is the "
    "least of those falls.",
)
def eos_is_predicted(runs: SeedRuns) -> Numbers:
    """The six-task model's EOS accuracy on lengths 5 to 50, and on the longest, 46 to 50.

    By the paper's measure, EOS has only the task tokens to beat. By the strict one, items too.
    """
    numbers = {}
    for mode in ("teacher", "rollout"):
        for suffix, metric in {"": "eos_accuracy_paper", "_strict": "eos_accuracy"}.items():
            numbers[mode + suffix] = runs.accuracy_at(
                "six-task", metric, "length", range(5, 51), mode=mode
            )
        numbers[f"{mode}_longest"] = runs.accuracy_at(
            "six-task", "eos_accuracy_paper", "length", range(46, 51), mode=mode
        )
    return numbers


@section(errors_are_mild, eos_is_predicted, source=RECORDED)
def accuracy_by_length(study: Study) -> Iterator[Panel]:
    """How the six-task model fails on long sequences

    From here on, the six-task model is [1,4], which was the paper's best. It is tested on sequences
    up to twice as long as any that it was trained on.
    """
    scores = pick(study.scores, name="six-task")
    forced, rolled_out = pick(scores, mode="teacher"), pick(scores, mode="rollout")
    yield _by_length("Fig 3C, by length", "Six tasks, teacher-forced", forced, "task")
    yield _by_step("Fig 3C, by place", "Six tasks, teacher-forced", forced, "task")
    yield _by_length("Fig S1A", "Six tasks, under rollout", rolled_out, "task")
    yield _by_step("Fig S1B", "Six tasks, under rollout", rolled_out, "task")

    lengths = pick(scores, by="length").rename(columns={"at": "length"})
    summary = over_seeds(lengths, ["mode", "task", "length"], ["eos_accuracy_paper"])
    yield Panel(
        "Figs S1C and S1D",
        f"How often the end of the answer is predicted, by the paper's measure. {_BANDS}",
        interp.plot_summary(
            summary, "length", "task", panel="mode", shade=_TRAINING_LENGTHS, sharey=True
        ),
        summary,
    )


def _by_length(name: str, subject: str, scores: pd.DataFrame, hue: str) -> Panel:
    lengths = pick(_required(scores), by="length").rename(columns={"at": "length"})
    summary = over_seeds(lengths, [hue, "length"], ["item_accuracy", "items_exact", "items_95"])
    figure = interp.plot_summary(summary, "length", hue, shade=_TRAINING_LENGTHS, size=(7.5, 3.4))
    return Panel(name, f"{subject}. The training lengths are shaded. {_BANDS}", figure, summary)


def _by_step(name: str, subject: str, scores: pd.DataFrame, hue: str) -> Panel:
    steps = pick(_required(scores), by="step", lengths="longer").rename(columns={"at": "step"})
    summary = over_seeds(steps, [hue, "step"], ["item_accuracy", "label_accuracy"])
    caption = f"{subject}, at each place in answers of lengths 26 to 50. {_BANDS}"
    figure = interp.plot_summary(summary, "step", hue, xlabel="place in the answer")
    return Panel(name, caption, figure, summary)


def _required(scores: pd.DataFrame) -> pd.DataFrame:
    if scores.empty:
        raise MissingRun
    return scores
