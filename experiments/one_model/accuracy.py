import pandas as pd

import interp
from experiments.samples import lengths_from
from experiments.tables import pick, tenths


@interp.experiment
def accuracy(model: interp.Transformer, seed: int) -> dict:
    """Accuracy by length

    Twelve fresh sequences of each length, under each task. Teacher forcing feeds the model the
    true answer so far. Rollout feeds it its own items, so one slip can spoil the rest, and free
    decoding also leaves it to decide when to stop. "exact" is the share of answers that are wholly
    right. The shading marks the paper's training lengths. Twelve sequences make a point rough, even
    with no mistake among them: the table has each one's 95% interval.
    """
    low, high = lengths_from(model, 5, 50)
    batch = model.suite.sample(12 * (high - low + 1), (low, high), seed=seed, even_lengths=True)
    scores = pd.concat(
        interp.evaluate(model, batch, mode) for mode in ("teacher", "rollout", "free")
    )
    metrics = ["item_accuracy", "label_accuracy", "exact"]
    by_length = interp.summarize(scores, ["task", "length"], metrics, seed=seed)
    scores["lengths"] = scores["length"].gt(25).map({False: "up to 25", True: "over 25"})
    forced = pick(scores, mode="teacher")
    overall = interp.summarize(scores, "lengths", [*metrics, "eos_accuracy"], seed=seed)
    return {
        "finding": f"On lengths {low} to {high}, the model gets "
        f"{tenths(forced['item_accuracy'].mean())} of item features right under teacher forcing.",
        "accuracy by length": interp.plot_summary(
            by_length, "length", "task", shade=(low, min(25, high)), bands=False
        ),
        "The data": {"overall": overall, "by length and task": by_length},
    }
