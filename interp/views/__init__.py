"""Plots and pages. They draw what analyses return, and never compute."""

from interp.views.attention import AttentionView, view_attention
from interp.views.circuits import plot_circuit, plot_shared_edges
from interp.views.heatmaps import (
    plot_attribution,
    plot_effects,
    plot_head_scores,
    plot_task_similarity,
)
from interp.views.maps import plot_attention
from interp.views.pages import View
from interp.views.probes import plot_cross_decoding, plot_probes
from interp.views.representations import plot_label_modes, plot_label_order, plot_projection
from interp.views.summaries import plot_group_similarity, plot_logit_lens, plot_summary
from interp.views.tokens import TokenView, view_tokens
from interp.views.variance import plot_partition
from interp.views.weights import plot_attention_tables

__all__ = [
    "AttentionView",
    "TokenView",
    "View",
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
    "view_attention",
    "view_tokens",
]
