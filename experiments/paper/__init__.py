"""Li & McClelland (2023), figure by figure, with a verdict on each claim."""

from experiments.paper import (
    accuracy_tables,
    architectures,
    encodings,
    shared_code,
    single_task,
    six_task,
    sort_keys,
    tasks,
    variance,
)

PAGES = {
    "Paper: labels": (tasks.the_tasks, encodings.encodings, encodings.label_embeddings),
    "Paper: layers": (
        architectures.depth,
        architectures.head_placement,
        architectures.accuracy_by_length,
    ),
    "Paper: attention": (
        single_task.single_task_attention,
        single_task.eos_attention,
        six_task.head_ablation,
        six_task.task_embeddings,
        six_task.six_task_attention,
    ),
    "Paper: variance": (
        sort_keys.sort_keys,
        variance.input_embeddings,
        variance.layer_0_variance,
        variance.last_layer,
    ),
    "Paper: groups": (shared_code.group_similarity, shared_code.cross_decoding),
    "Paper: tables": (accuracy_tables.tables,),
}
