"""The paper's Tables S2 and S3, our longer models and the variants, as fields of a `Config`."""

from typing import Any

from interp.tasks.paper import NARROWER_FEATURES, WIDER_FEATURES

Fields = dict[str, Any]


def _single_task(task: str, heads: tuple[int, ...], encoding: str = "label") -> Fields:
    # The widths give one-layer and two-layer models about as many parameters.
    d_model = 184 if len(heads) == 1 else 128
    return {
        "suite": {"tasks": [task], "task_tokens": False},
        "architecture": {"heads": heads, "d_model": d_model, "encoding": encoding},
    }


def six_task_name(heads: tuple[int, int]) -> str:
    return "six-task" if heads == (1, 4) else f"six-task-{heads[0]}-{heads[1]}"


TABLE_S2 = {
    "copy": _single_task("copy", (1,)),
    "reverse": _single_task("reverse", (1,)),
    "sort-1": _single_task("sort_shape", (1,)),
    "sort-2": _single_task("sort_shape", (2,)),
    "sort": _single_task("sort_shape", (1, 1)),
    "group": _single_task("group_shape", (1, 1)),
    "sort-sinusoidal": _single_task("sort_shape", (1, 1), "sinusoidal"),
    "sort-learnable": _single_task("sort_shape", (1, 1), "learnable"),
}

TABLE_S3: dict[str, Fields] = {
    six_task_name(heads): {"architecture": {"heads": heads}}
    for n in (1, 2, 3, 4, 6)
    for heads in ((n, n), (n, 1), (1, n))
}

EXACT: Fields = {"architecture": {"heads": (2, 6), "d_mlp": 128}, "recipe": {"name": "exact"}}
LONG: Fields = EXACT | {
    "suite": {"n_labels": 100},
    # Short sequences compare few labels, and this model has twice as many to put in order.
    "recipe": {"name": "exact", "steps": 40_000, "lengths": (10, 25), "lengths_per_batch": 1},
    "longer_lengths": (26, 100),
}
TEN_TIMES: Fields = {
    "suite": {"features": WIDER_FEATURES, "n_labels": 256},
    # A head needs room for the 38 waves of a label, and to match a group as well.
    "architecture": {"heads": (4, 4), "d_model": 192, "d_mlp": 192, "label_basis": "fourier"},
    "recipe": {
        "name": "quick",
        "steps": 28_000,
        "batch_size": 48,
        "lengths": (1, 25),
        "lengths_per_batch": 1,
        "length_power": 2.0,
        "clustered_fraction": 0.3,
        "learning_rate": 4e-3,
        "cooldown_fraction": 0.85,
    },
    "longer_lengths": (26, 250),
    "test_rows": 2_700,
    "decoded_rows": 300,
}
LABEL_GAPS: Fields = {
    "suite": TEN_TIMES["suite"],
    "architecture": {"heads": (2, 4), "d_mlp": 128, "label_gaps": True},
    "recipe": TEN_TIMES["recipe"]
    | {
        "steps": 14_000,
        "excerpt_fraction": 0.5,
        "learning_rate": 3e-3,
        "weight_decay": 0.03,
        "cooldown_fraction": 0.6,
        "precision": "float32",  # late in the run, bfloat16 rounds away much of the gradient
        "evaluations": 5,
        "validation_rows": 48,
    },
    "longer_lengths": (26, 250),
    "test_rows": 600,
    "decoded_rows": 120,
}
# What is left is rare, so this goes on with lists that are nearly wrong, or that a search finds.
HARD_LISTS: Fields = LABEL_GAPS | {
    "start_from": "six-task-gaps-quick-0",
    "recipe": LABEL_GAPS["recipe"]
    | {
        "steps": 9_000,
        "hard_fraction": 0.5,
        "own_rows": 16,
        "own_share": 0.15,
        "changed_fraction": 0.75,
        "search_every": 200,
        "search_lengths": (8, 3, 12, 5, 9, 2),
        "search_items": 600,
        "search_rounds": 100,
        "special_token_weight": 0.3,  # with less, it forgets to stop at the end of a long sort
        "learning_rate": 1e-3,
        "cooldown_fraction": 0.9,
        "evaluations": 2,
    },
}
# For TransformerLens's own tools, which take the stream for a plain sum.
PRENORM_EXACT: Fields = {
    "architecture": {"heads": (4, 4), "d_mlp": 128, "norm": "pre", "output_projection": True},
    "recipe": {
        "name": "exact",
        "steps": 12_000,
        "optimizer": "soap",
        "betas": (0.9, 0.95),
        "learning_rate": 3e-3,
    },
}
SELECTING_TASKS = [
    "copy",
    {"name": "reds", "keys": ["position"], "where": {"color": "red"}},
    {
        "name": "no_stars",
        "keys": ["position"],
        "where": {"shape": ["circle", "square", "pentagon", "cross"]},
    },
    {"name": "one_of_each", "keys": ["position"], "distinct": "shape"},
    {"name": "top_3", "keys": ["shape", "color", "texture"], "first": 3},
    {"name": "circles_by_color", "keys": ["color"], "where": {"shape": "circle"}},
]
SELECT: Fields = {
    "suite": {"tasks": SELECTING_TASKS},
    "architecture": {"heads": (4, 4), "d_model": 128, "d_mlp": 128, "label_gaps": True},
    "recipe": {
        "name": "quick",
        "steps": 5_000,
        "batch_size": 48,
        "lengths": (1, 25),
        "lengths_per_batch": 1,
        "clustered_fraction": 0.2,
        "special_token_weight": 0.3,  # when to stop is now a part of the task
        "learning_rate": 4e-3,
        "weight_decay": 0.05,
        "cooldown_fraction": 0.6,
        "precision": "float32",
        "evaluations": 5,
    },
    "test_rows": 3_000,
    "decoded_rows": 3_000,
}
SELECT_HARD: Fields = SELECT | {
    "start_from": "six-select-quick-0",
    "recipe": SELECT["recipe"]
    | {
        "steps": 2_000,
        "length_power": 2.0,
        "hard_fraction": 0.5,
        "learning_rate": 1e-3,
        "weight_decay": 0.0,
        "cooldown_fraction": 0.9,
        "evaluations": 2,
    },
}


def _variant(learning_rate: float, suite: Fields | None = None, **architecture: Any) -> Fields:
    recipe = {"name": "quick", "learning_rate": learning_rate}
    return {"suite": suite or {}, "architecture": architecture, "recipe": recipe}


_SORTS = {"tasks": ["sort_shape", "sort_color"]}
# `sortlens measure rates` finds the learning rates. ALiBi needs several heads in a layer,
# so every way to show position has them.
VARIANTS = {
    "positions-labels": _variant(5e-3, heads=(4, 4)),
    "positions-none": _variant(1e-2, heads=(4, 4), encoding="none"),
    "positions-rope": _variant(5e-3, heads=(4, 4), encoding="rope"),
    "positions-alibi": _variant(1e-2, heads=(4, 4), encoding="alibi"),
    "sorts-ascending": _variant(5e-3, _SORTS),
    "sorts-shuffled": _variant(1e-2, _SORTS | {"labels": "shuffled"}),
    "six-task-prenorm": _variant(5e-3, norm="pre"),
    "six-task-attention-only": _variant(5e-3, d_mlp=0),
}

# The testbed's members. Without norms, two can share a stream and keep their logits.
TESTBED: Fields = {
    "suite": {
        "features": NARROWER_FEATURES,
        "tasks": ["copy", "reverse", "group_shape", "sort_color"],
        "n_labels": 8,
    },
    "architecture": {
        "heads": (2, 4),
        "d_model": 48,
        "d_mlp": 48,
        "norm": "none",
        "output_projection": True,
    },
    "recipe": {
        "name": "fast",
        "steps": 3_000,
        "lengths": (3, 6),
        "length_power": 2.0,
        "optimizer": "soap",
        "learning_rate": 6e-3,
        "betas": (0.9, 0.95),
        "precision": "float32",
        "evaluations": 10,
    },
    "test_rows": 1_200,
}

LONGER = {
    "six-task-exact": EXACT,
    "six-task-long": LONG,
    "six-task-250": TEN_TIMES,
    "six-task-gaps": LABEL_GAPS,
    "six-task-10x": HARD_LISTS,
    "six-task-prenorm-exact": PRENORM_EXACT,
    "six-select": SELECT,
    "six-select-hard": SELECT_HARD,
    "six-task-robust": EXACT | {"start_from": "six-task-exact", "recipe": {"name": "mend"}},
}
PRESETS = TABLE_S2 | TABLE_S3 | LONGER | VARIANTS | {"testbed": TESTBED}
