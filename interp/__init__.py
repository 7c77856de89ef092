"""sortlens's library: tasks, models, interventions, analyses and views.

>>> import interp
>>> model = interp.load("six-task")
>>> batch = model.suite.sample(20, length=30, seed=0)
>>> with interp.ablate(model, "L0H0"):
...     scores = interp.evaluate(model, batch, mode="rollout")
>>> len(scores)
120
"""

import importlib
import random
from types import ModuleType
from typing import TYPE_CHECKING, Any

from interp.errors import InputError
from interp.evaluation import evaluate, evaluate_tokens, summarize
from interp.interventions import ablate, edit, keep_only, knock_out, patch, patch_path, project_out
from interp.model import (
    ActivationCache,
    Architecture,
    Transformer,
    constructed_model,
    list_models,
    load,
    save,
)
from interp.tasks import (
    Batch,
    Feature,
    Pairs,
    Positions,
    Relation,
    Suite,
    Task,
    register_relation,
    register_task,
)

if TYPE_CHECKING:
    from interp.analyses import (
        Activations,
        AttentionMaps,
        Circuit,
        Partition,
        Probe,
        ablation_effects,
        attention_maps,
        attention_tables,
        attention_to,
        collect,
        collect_many,
        collect_text,
        compare_representations,
        cross_decode,
        cross_decoding_matrix,
        evaluate_pairs,
        explain,
        feature_subspace,
        find_circuit,
        fit_probe,
        group_similarity,
        input_embeddings,
        label_modes,
        label_order,
        logit_attribution,
        logit_lens,
        partition_by_task,
        partition_current_and_next,
        partition_variance,
        patching_effects,
        probe,
        project,
        random_subspace,
        score_heads,
        sweep_probes,
        task_similarity,
    )
    from interp.lab import (
        Claim,
        Experiment,
        Runs,
        Verdict,
        find_experiments,
        over_training,
        write_report,
    )
    from interp.lab.experiment import experiment
    from interp.views import (
        AttentionView,
        plot_attention,
        plot_attention_tables,
        plot_attribution,
        plot_circuit,
        plot_cross_decoding,
        plot_effects,
        plot_group_similarity,
        plot_head_scores,
        plot_label_modes,
        plot_label_order,
        plot_logit_lens,
        plot_partition,
        plot_probes,
        plot_projection,
        plot_shared_edges,
        plot_summary,
        plot_task_similarity,
        view_attention,
        view_tokens,
    )

# These bring in scikit-learn, SciPy and matplotlib, so each is imported when it is first used.
_IMPORTED_ON_USE = ("analyses", "views", "lab")

__all__ = [
    "ActivationCache",
    "Activations",
    "Architecture",
    "AttentionMaps",
    "AttentionView",
    "Batch",
    "Circuit",
    "Claim",
    "Experiment",
    "Feature",
    "InputError",
    "Pairs",
    "Partition",
    "Positions",
    "Probe",
    "Relation",
    "Runs",
    "Suite",
    "Task",
    "Transformer",
    "Verdict",
    "ablate",
    "ablation_effects",
    "attention_maps",
    "attention_tables",
    "attention_to",
    "collect",
    "collect_many",
    "collect_text",
    "compare_representations",
    "constructed_model",
    "cross_decode",
    "cross_decoding_matrix",
    "edit",
    "evaluate",
    "evaluate_pairs",
    "evaluate_tokens",
    "experiment",
    "explain",
    "feature_subspace",
    "find_circuit",
    "find_experiments",
    "fit_probe",
    "group_similarity",
    "input_embeddings",
    "keep_only",
    "knock_out",
    "label_modes",
    "label_order",
    "list_models",
    "load",
    "logit_attribution",
    "logit_lens",
    "over_training",
    "partition_by_task",
    "partition_current_and_next",
    "partition_variance",
    "patch",
    "patch_path",
    "patching_effects",
    "plot_attention",
    "plot_attention_tables",
    "plot_attribution",
    "plot_circuit",
    "plot_cross_decoding",
    "plot_effects",
    "plot_group_similarity",
    "plot_head_scores",
    "plot_label_modes",
    "plot_label_order",
    "plot_logit_lens",
    "plot_partition",
    "plot_probes",
    "plot_projection",
    "plot_shared_edges",
    "plot_summary",
    "plot_task_similarity",
    "probe",
    "project",
    "project_out",
    "random_subspace",
    "register_relation",
    "register_task",
    "save",
    "score_heads",
    "summarize",
    "sweep_probes",
    "task_similarity",
    "view_attention",
    "view_tokens",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name in __all__ or name in _IMPORTED_ON_USE:
        for package in _IMPORTED_ON_USE:
            module = _import(package)
            if name == package:
                return module
            if name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _import(package: str) -> ModuleType:
    state = random.getstate()  # importing scikit-learn draws from the global generator
    try:
        return importlib.import_module(f"{__name__}.{package}")
    finally:
        random.setstate(state)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
