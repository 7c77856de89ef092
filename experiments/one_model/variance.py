import interp
from experiments.samples import of_length_30


@interp.experiment
def variance(model: interp.Transformer, seed: int) -> dict:
    """Layer 0's variance

    What layer 0's output encodes about the input and output items of 200 sequences of length 30.
    One SVD covers all tasks, and within each task every dimension is regressed on the features and
    then the label. The share "task" is that task's offset from the mean of all. The second figure
    draws each item's mean activation in its own shape and colour.
    """
    batch = of_length_30(model, 200, seed)
    acts = interp.collect(model, batch, "blocks.0.hook_resid_post", role=["input", "output"])
    partition = interp.partition_by_task(acts, seed=seed)
    largest = partition.total.drop(columns=["task", "residual"], errors="ignore").idxmax(axis=1)
    leaders = ", ".join(f"{factor} under {task}" for task, factor in largest.items())
    items = interp.project(acts)
    return {
        "finding": f"The factor with the most variance is {leaders}.",
        "variance by dimension": (interp.plot_partition(partition), partition.dimensions),
        "items in the top components": (interp.plot_projection(items), items),
        "The data": {"shares": partition.shares},
    }
