"""Li & McClelland (2023), figure by figure, with a verdict on each claim."""

from experiments.paper import (
    architectures,
    encodings,
    representations,
    single_task,
    six_task,
    sort_keys,
    tables,
)

EXPERIMENTS = (
    encodings.encodings,
    encodings.label_embeddings,
    architectures.depth,
    architectures.head_placement,
    architectures.accuracy_by_length,
    single_task.single_task_attention,
    single_task.eos_attention,
    six_task.head_ablation,
    six_task.task_embeddings,
    six_task.six_task_attention,
    sort_keys.sort_keys,
    representations.input_embeddings,
    representations.layer_0_variance,
    representations.group_similarity,
    representations.cross_decoding,
    representations.last_layer,
    tables.tables,
)
