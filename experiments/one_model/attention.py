import interp
from experiments.findings import Number, draw_attention, draw_numbers
from experiments.presenting import percent, pick
from experiments.samples import lengths_from, of_length_30


@interp.experiment
def attention(model: interp.Transformer, seed: int) -> dict:
    """What the heads attend to

    Each head's attention on each named relation, from the positions that predict an answer item,
    over 100 sequences of length 30. The bottom row is what even attention would score. Then come
    one sequence's maps, with the input in answer order so that attention to the next item is a
    diagonal, and a shorter sequence in circuitsvis.
    """
    batch = of_length_30(model, 100, seed)
    scores = interp.score_heads(model, batch, seed=seed)
    maps = [interp.attention_maps(model, batch, row) for row in range(len(model.suite.tasks))]
    # The first of the tasks with the most sort keys has the most to show.
    task = max(model.suite.tasks, key=lambda task: len(task.keys or ())).name
    short = model.suite.sample(1, lengths_from(model, 10, 10), seed=seed, task=task)
    on_next_item = pick(scores, relation="next_item").groupby("head")["mean"].mean()
    return {
        "finding": f"{on_next_item.idxmax()} attends most to the next item of the answer, which "
        f"gets {percent(on_next_item.max())} of its attention.",
        "attention to the next item, over all tasks": draw_numbers(
            Number(str(head), share, percent) for head, share in on_next_item.items()
        ),
        "attention by relation": (interp.plot_head_scores(scores), scores),
        "maps": draw_attention(*maps),
        "heads": interp.view_attention(model, short, order="output"),
    }
