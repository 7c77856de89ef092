import numpy as np
import pandas as pd
import pytest
from small_runs import tiny, train

import interp
import training
from training import measures
from training.data import training_batches


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize(
    "recipe", [{}, {"crowded_fraction": 1.0}, {"name": "paper", "dataset_size": 300}]
)
def test_training_shows_every_combination_but_those_held_out(recipe, repeats):
    suite = {"held_out": ["red circle", "reverse: blue"], "repeats": repeats}
    config = training.Config(suite=suite, recipe=recipe | {"batch_size": 240, "lengths": (15, 25)})
    draw, shown = training_batches(config, config.suite), np.zeros((6, 5, 5), dtype=bool)
    for step in range(3):
        layout = draw(step).layout
        shown[tuple(layout[name][layout.mask("input")] for name in ("task", "shape", "color"))] = 1
    expected = np.ones_like(shown)
    expected[:, 0, 1] = expected[1, :, 4] = False
    assert (shown == expected).all()


def test_the_split_is_scored_on_its_own_steps_too(tmp_path):
    config = tiny().replace(test_rows=40)
    model = train(config.replace(suite=config.suite.replace(held_out="copy: red")), out=tmp_path)
    assert interp.load(tmp_path).suite.held_out == ("copy: red",)
    runs = interp.Runs(tmp_path)
    for table in (runs.metrics, runs.curves, runs.scores):
        assert set(table.query("lengths == 'held_out'")["task"]) - {"all"} == {"copy"}

    batch = model.suite.sample(20, (2, 4), even_lengths=True, purpose="test", split="held_out")
    steps = interp.evaluate_tokens(model, batch)
    is_red = batch.meta.query("role == 'output'")["color"].eq(1).to_numpy(dtype=bool)
    (line,) = runs.metrics.query(
        "lengths == 'held_out' and mode == 'teacher' and task == 'all'"
    ).itertuples()
    means = [part.groupby("row")["item_accuracy"].mean().mean() for part in (steps, steps[is_red])]
    assert [line.item_accuracy, line.held_out_item_accuracy] == pytest.approx(means, abs=1e-5)


@pytest.mark.parametrize("splits", [["training", "longer", "held_out"], ["training", "held_out"]])
def test_it_has_no_say_in_which_weights_are_kept(splits):
    points = pd.DataFrame({"lengths": splits, "label_accuracy": range(len(splits))})
    points["item_accuracy"] = 10 * points["label_accuracy"]
    longest = len(splits) - 2
    assert measures.selection_score(points.to_dict("records")) == (longest, 10 * longest)


def test_a_position_encoding_does_not_undo_shuffled_labels():
    suite = {"tasks": ["sort_shape"], "labels": "shuffled"}
    with pytest.raises(interp.InputError, match="shuffled"):
        interp.Transformer(interp.Suite(**suite), interp.Architecture(encoding="rope"))
    with pytest.raises(interp.InputError, match="shuffled"):
        training.Config(suite=suite, architecture={"encoding": "learnable"})
