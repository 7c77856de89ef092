# The public names. Each is imported when it is first used.

from .analyses.activations.collecting import (
    collect as collect,
    collect_many as collect_many,
    input_embeddings as input_embeddings,
)
from .analyses.activations.core import Activations as Activations
from .analyses.activations.text import collect_text as collect_text
from .analyses.attention.heads import (
    AttentionMaps as AttentionMaps,
    attention_maps as attention_maps,
    attention_to as attention_to,
    score_heads as score_heads,
)
from .analyses.attention.value_tables import attention_tables as attention_tables
from .analyses.causal.attribution import (
    logit_attribution as logit_attribution,
    logit_lens as logit_lens,
)
from .analyses.causal.circuits import Circuit as Circuit, find_circuit as find_circuit
from .analyses.causal.effects import (
    ablation_effects as ablation_effects,
    evaluate_pairs as evaluate_pairs,
    patching_effects as patching_effects,
)
from .analyses.causal.erasure import erase as erase, erasure_effects as erasure_effects
from .analyses.explain.step import explain as explain
from .analyses.failures import find_failures as find_failures
from .analyses.geometry.comparison import compare_representations as compare_representations
from .analyses.geometry.cosines import group_similarity as group_similarity
from .analyses.geometry.embeddings import (
    label_modes as label_modes,
    label_order as label_order,
    task_similarity as task_similarity,
)
from .analyses.geometry.projection import project as project
from .analyses.probes.api import (
    cross_decode as cross_decode,
    cross_decoding_matrix as cross_decoding_matrix,
    fit_probe as fit_probe,
    probe as probe,
    sweep_probes as sweep_probes,
)
from .analyses.probes.fitted import Probe as Probe
from .analyses.variance.fit import Partition as Partition
from .analyses.variance.partitions import (
    feature_subspace as feature_subspace,
    partition_by_task as partition_by_task,
    partition_current_and_next as partition_current_and_next,
    partition_variance as partition_variance,
    random_subspace as random_subspace,
)
from .errors import InputError as InputError
from .evaluation.scores import evaluate as evaluate, evaluate_tokens as evaluate_tokens
from .evaluation.summary import summarize as summarize
from .interventions.ablation import ablate as ablate
from .interventions.edges import patch_edges as patch_edges, patch_path as patch_path
from .interventions.edits import edit as edit
from .interventions.masks import keep_only as keep_only, knock_out as knock_out
from .interventions.patching import patch as patch
from .interventions.subspaces import project_out as project_out
from .model.architecture import Architecture as Architecture
from .model.hooked_transformer.cache import ActivationCache as ActivationCache
from .model.transformer import Transformer as Transformer
from .report.claims import Claim as Claim, Verdict as Verdict
from .report.experiment import (
    Experiment as Experiment,
    experiment as experiment,
    find_experiments as find_experiments,
)
from .report.writer import write_report as write_report
from .runs.collection import Runs as Runs, list_models as list_models
from .runs.snapshots import over_training as over_training
from .runs.storage import load as load, save as save
from .tasks.batch import Batch as Batch
from .tasks.pairs import Pairs as Pairs
from .tasks.relations import (
    Positions as Positions,
    Relation as Relation,
    register_relation as register_relation,
)
from .tasks.rules import Task as Task, register_task as register_task
from .tasks.suite import Suite as Suite
from .tasks.vocabulary import Feature as Feature
from .testbed.constructed import constructed_model as constructed_model
from .testbed.scoring import score_method as score_method
from .views.figures.attention import plot_attention as plot_attention
from .views.figures.circuits import (
    plot_circuit as plot_circuit,
    plot_shared_links as plot_shared_links,
)
from .views.figures.edges import plot_edges as plot_edges
from .views.figures.heatmaps import (
    plot_attribution as plot_attribution,
    plot_effects as plot_effects,
    plot_head_scores as plot_head_scores,
    plot_task_similarity as plot_task_similarity,
)
from .views.figures.probes import (
    plot_cross_decoding as plot_cross_decoding,
    plot_probes as plot_probes,
)
from .views.figures.representations import (
    plot_label_modes as plot_label_modes,
    plot_label_order as plot_label_order,
    plot_projection as plot_projection,
)
from .views.figures.summaries import (
    plot_group_similarity as plot_group_similarity,
    plot_logit_lens as plot_logit_lens,
    plot_summary as plot_summary,
)
from .views.figures.value_tables import plot_attention_tables as plot_attention_tables
from .views.figures.variance import plot_partition as plot_partition
from .views.pages.attention import AttentionView as AttentionView, view_attention as view_attention
from .views.pages.tokens import view_tokens as view_tokens
