import interp
from experiments.findings import Number, draw_numbers
from experiments.presenting import pick, points
from experiments.samples import lengths_from


@interp.experiment
def ablation(model: interp.Transformer, seed: int) -> dict:
    """Each head's ablation

    The drop in accuracy when one head's output is zeroed, on 50 sequences of lengths 26 to 50
    under each task. Teacher forcing corrects each mistake before the next step, so a head that
    matters only at a few steps shows its worth under rollout.
    """
    batch = model.suite.sample(50, lengths_from(model, 26, 50), seed=seed, even_lengths=True)
    heads = model.all_head_labels()
    drops = interp.ablation_effects(model, batch, heads, mode=["teacher", "rollout"], seed=seed)
    figure = interp.plot_effects(drops, ["item_accuracy", "label_accuracy"])
    rolled_out = pick(drops, mode="rollout", metric="item_accuracy")
    by_head = rolled_out.groupby("component")["mean"].mean()
    return {
        "finding": f"Under rollout, item accuracy falls most without {by_head.idxmax()}, by "
        f"{points(by_head.max())}, and least without {by_head.idxmin()}, by "
        f"{points(by_head.min())}.",
        "drop in item accuracy under rollout, over all tasks": draw_numbers(
            Number(str(head), drop, points) for head, drop in by_head.items()
        ),
        "drop in accuracy": (figure, drops),
    }
