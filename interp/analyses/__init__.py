"""Analyses return data, and never draw."""

from interp.analyses.activations import Activations
from interp.analyses.attention import AttentionMaps, attention_maps, attention_to, score_heads
from interp.analyses.attribution import logit_attribution, logit_lens
from interp.analyses.circuits import Circuit, find_circuit
from interp.analyses.collecting import collect, collect_many, input_embeddings
from interp.analyses.comparison import compare_representations
from interp.analyses.effects import ablation_effects, evaluate_pairs, patching_effects
from interp.analyses.explaining import explain
from interp.analyses.factor_fit import Partition
from interp.analyses.fitted import Probe
from interp.analyses.geometry import (
    group_similarity,
    label_modes,
    label_order,
    project,
    task_similarity,
)
from interp.analyses.probes import (
    cross_decode,
    cross_decoding_matrix,
    fit_probe,
    probe,
    sweep_probes,
)
from interp.analyses.text import collect_text
from interp.analyses.variance import (
    feature_subspace,
    partition_by_task,
    partition_current_and_next,
    partition_variance,
    random_subspace,
)
from interp.analyses.weights import attention_tables

__all__ = [
    "Activations",
    "AttentionMaps",
    "Circuit",
    "Partition",
    "Probe",
    "ablation_effects",
    "attention_maps",
    "attention_tables",
    "attention_to",
    "collect",
    "collect_many",
    "collect_text",
    "compare_representations",
    "cross_decode",
    "cross_decoding_matrix",
    "evaluate_pairs",
    "explain",
    "feature_subspace",
    "find_circuit",
    "fit_probe",
    "group_similarity",
    "input_embeddings",
    "label_modes",
    "label_order",
    "logit_attribution",
    "logit_lens",
    "partition_by_task",
    "partition_current_and_next",
    "partition_variance",
    "patching_effects",
    "probe",
    "project",
    "random_subspace",
    "score_heads",
    "sweep_probes",
    "task_similarity",
]
