import pytest
import torch
from small_runs import stored, tiny, train

import interp
import training
from interp import InputError
from interp.runs.records import read_record
from interp.runs.run_settings import data_name
from training.learner import Learner
from training.replay import ReplayBuffer

SUITE = tiny().suite
DATA = SUITE.sample(3, (2, 6), seed=5, even_lengths=True)
MENDING = {"search_every": 4, "search_items": 12, "search_rounds": 2, "changed_fraction": 0.5}


def test_the_loss_mixes_own_lists_with_fresh_ones():
    config = tiny(own_share=0.25, special_token_weight=1, precision="float32")
    model, fresh = interp.Transformer(*config.built), SUITE.sample(2, 3)
    expected = 0.75 * model(fresh.tokens, "loss") + 0.25 * model(DATA.tokens, "loss")
    loss = Learner(model, config.recipe, "float32").backward(fresh, DATA)
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_given_lists_are_drawn_as_they_are():
    config = tiny().replace(data=DATA)
    drawn = ReplayBuffer(config, interp.Transformer(*config.built)).batch(0)
    assert set(drawn.texts) == set(DATA.texts)


@pytest.mark.slow
def test_a_list_that_fresh_ones_never_show_is_learned():
    config, data = tiny(steps=150, learning_rate=1e-2), SUITE.sample(1, 8, task="reverse")
    exact = [interp.evaluate(train(config, data=given), data)["exact"][0] for given in (None, data)]
    assert exact == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [{}, MENDING])
def test_a_run_resumes_from_its_folder_alone_and_ends_the_same(tmp_path, recipe):
    train(tiny(**recipe), data=DATA, out=tmp_path / "whole")
    with pytest.raises(training.Paused):
        train(tiny(**recipe), data=DATA, out=tmp_path / "paused", pause_after=0)
    for _ in range(8):  # a step each, so that some begin with a search
        with pytest.raises(training.Paused):
            train(out=tmp_path / "paused", resume=True, pause_after=0)
    with pytest.raises(InputError, match=r"its data is '6 lists \(\w+\)', not '2 lists"):
        train(tiny(**recipe), data=DATA[:2], out=tmp_path / "paused", resume=True)
    train(out=tmp_path / "paused", resume=True)
    assert stored(tmp_path / "paused") == stored(tmp_path / "whole")


def test_longer_begins_above_the_data_in_this_run_and_the_next(tmp_path):
    model = train(tiny(steps=1), data=DATA, out=tmp_path / "run")
    longest = DATA.lengths.max()
    assert (
        longest > 4
        and read_record(tmp_path / "run")["metrics"]["longer"]["lengths"][0] == longest + 1
    )
    with pytest.raises(InputError, match=f"which reach {longest}"):
        training.Config(start_from=model, longer_lengths=(5, 8))


def test_mending_searches_no_longer_lists_than_its_start_saw():
    start = train(tiny(steps=1))
    config = training.Config(start_from=start, recipe={"name": "mend"} | MENDING)
    replay = ReplayBuffer(config, start)
    for step in range(20):
        replay.search_if_due(step)
    assert replay.searches == 5 and set(replay.lists.lengths) == {3, 4}
    assert config.splits["longer"][0] == 5


def test_bad_data_is_refused():
    holding = tiny().replace(suite={"held_out": ["copy: red"]})
    holding.replace(data=["reverse: red star solid"])
    edited = SUITE.sample(1, 2)
    edited.tokens[0, 1] += 1
    for config, data, message in [
        (holding, ["red star solid"], "holds out, in 'copy: star red solid"),
        (tiny(), interp.Suite().sample(1, 2, task="copy"), "data: |other tasks"),
        (tiny(), ["copy: red star solid", "copy: red star"], "2 of 2 .*no texture"),
        (tiny(), "lists.txt", "holds the lists themselves"),
        (tiny(), edited, "edited in place"),
        (tiny(), torch.ones(2, 3), "data"),
        (tiny(), interp.find_failures(interp.constructed_model(), climbs=1, rounds=0), "empty"),
    ]:
        with pytest.raises(InputError, match=message):
            train(config, data=data)


def test_lists_from_an_open_file_outlast_later_changes(tmp_path):
    (tmp_path / "lists.txt").write_text("copy: red star solid\nreverse: blue star empty\n\n")
    for make in (training.Config, training.Config().replace):
        with (tmp_path / "lists.txt").open() as lines:
            config = make(data=lines)
        assert config.replace(start_from="six-task").data_batch.rows["task"].tolist() == [
            "copy",
            "reverse",
        ]
        assert data_name(config.data) == data_name(config.data[:2]) != data_name(config.data[:1])
