import interp
from experiments.paper.shared_code import UNSCALED
from experiments.presenting import percent
from experiments.samples import of_length_30


@interp.experiment
def cross_decoding(model: interp.Transformer, seed: int) -> dict:
    """Cross-decoding

    Does layer 0 give whatever a task groups by one shared code? A logistic regression learns to
    read the grouping feature from the output items of 150 sequences under one task. On 50 other
    sequences it is then scored on each grouping feature under each task that groups. Beside it are
    the same probe on the input embedding and on an untrained model, a control task, and chance.
    As in the paper, the activations are not standardised.
    """
    # The answers of a task that selects may hold only one of a feature's values.
    tasks = [task for task in model.suite.tasks if not task.selects]
    grouping = {task.name: task.group_by for task in tasks if task.group_by}
    if not grouping:
        return {"finding": "None of this model's tasks groups all items by a feature."}
    batch = of_length_30(model, 200, seed)
    acts = interp.collect(model, batch, "blocks.0.hook_resid_post", role="output")
    task, feature = next(iter(grouping.items()))
    tests = [(name, target) for target in dict.fromkeys(grouping.values()) for name in grouping]
    scores = interp.cross_decode(acts, (task, feature), tests, estimator=UNSCALED, seed=seed)
    accuracies = scores.set_index(["task", "target"])["accuracy"]
    transfers = [
        f"{percent(accuracies[name, target])} for {target} under {name}"
        for name, target in grouping.items()
    ]
    return {
        "finding": f"A probe for {feature} under {task} has an accuracy of {', '.join(transfers)}.",
        f"a probe for {feature}, trained under {task}": (interp.plot_probes(scores), scores),
    }
