"""Analyses return data, and never draw."""

from interp.analyses.activations import Activations, collect, collect_many, input_embeddings
from interp.analyses.attention import AttentionMaps, attention_maps, score_heads
from interp.analyses.attribution import logit_attribution, logit_lens
from interp.analyses.effects import ablation_effects, evaluate_pairs, patching_effects
from interp.analyses.geometry import (
    group_similarity,
    label_modes,
    label_order,
    project,
    task_similarity,
)
from interp.analyses.probes import cross_decode, cross_decoding_matrix, probe, sweep_probes
from interp.analyses.variance import (
    Partition,
    partition_by_task,
    partition_current_and_next,
    partition_variance,
)

__all__ = [
    "Activations",
    "AttentionMaps",
    "Partition",
    "ablation_effects",
    "attention_maps",
    "collect",
    "collect_many",
    "cross_decode",
    "cross_decoding_matrix",
    "evaluate_pairs",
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
    "score_heads",
    "sweep_probes",
    "task_similarity",
]
