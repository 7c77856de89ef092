import pytest
import torch

import interp
from interp import Feature, InputError, Suite, Task


def numbered(name, count):
    return Feature(name=name, values=[f"{name}{value}" for value in range(count)])


DESCENDING = Task(name="down", keys=["-color", "texture", "-position"])
UP = Task(name="up", keys=["a"])
TENS = [numbered(name, 10) for name in "abc"]
SUITES = {
    "paper": Suite(),
    "repeats": Suite(tasks=["sort_shape", DESCENDING], repeats=True),
    "no task tokens": Suite(tasks=["group_color"], task_tokens=False),
    "shuffled": Suite(tasks=["sort_shape", "sort_color"], labels="shuffled"),
    "no labels": Suite(tasks=["sort_shape"], labels="none"),
    "index": Suite(tasks=["reverse", "group_shape"], labels="index"),
    "most orders": Suite(
        features=TENS, tasks=[Task(name="t", keys=["a", "-b", "c"])], repeats=True
    ),
    "most keys": Suite(
        features=[numbered(name, 2) for name in "abcdefg"],
        tasks=[Task(name="t", keys=list("abcdefg")), "copy"],
        repeats=True,
        n_labels=20,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SUITES)
def test_every_whole_answer_is_right_at_every_length(name):
    suite = SUITES[name]
    model = interp.constructed_model(suite=suite, seed=3)
    assert model.suite == suite
    batch = suite.sample(suite.max_length, (1, suite.max_length), even_lengths=True)
    assert interp.evaluate(model, batch, "free")["exact"].all()
    assert interp.find_failures(model, climbs=6, rounds=15).broken == 0


def test_roles_follow_the_shuffle_and_the_seed_changes_no_logit():
    suite = Suite(tasks=["copy", "group_shape"], n_labels=8)
    batch, models = (
        suite.sample(6, 8),
        [interp.constructed_model(seed, suite=suite) for seed in range(4)],
    )
    assert len({tuple(model.roles.values()) for model in models}) > 2
    for model in models:
        scored = batch.mask("predicting")
        torch.testing.assert_close(
            model(batch)[scored], models[0](batch)[scored], atol=1e-2, rtol=0
        )
        assert model.embed.W_item.abs().max() < 0.6  # no dimension means one thing
        for part, role in model.roles.items():
            with interp.ablate(model, part):
                exact = interp.evaluate(model, batch).groupby("task")["exact"].all()
            assert exact.tolist() == [role in ("decoy", "key 2"), role == "decoy"]


def test_roles_are_saved_with_the_model(tmp_path):
    model = interp.constructed_model(suite=Suite(tasks=["group_shape"], n_labels=8), seed=3)
    assert interp.load(interp.save(model, tmp_path / "known")).roles == model.roles


def test_what_cannot_be_written_is_refused():
    @interp.register_task
    def odd_last(items):
        return items["position"] % 2

    for suite, message in [
        (Suite(tasks=[odd_last]), "is a function"),
        (Suite(tasks=["copy"], labels="none"), "Without labels"),
        (SUITES["most orders"].replace(n_labels=4_000), "4,000,000 places apart, and float32"),
        (Suite(features=[numbered("a", 20_000)], tasks=[UP], n_labels=2), "stream's width would"),
        ("copy", "Pass an interp.Suite"),
    ]:
        with pytest.raises(InputError, match=message):
            interp.constructed_model(suite=suite)
