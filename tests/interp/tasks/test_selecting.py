"""Tasks that filter, remove duplicates or take the first few, and functions that give positions."""

import numpy as np
import plain
import pytest
from hypothesis import given, settings, strategies as st

import interp
import training
from interp import InputError, Suite, Task
from interp.tasks.relations import find_relations
from interp.tasks.rules import rule_checksums

NAMES = Suite().vocab.value_names
KEYS = [sign + name for name in [*NAMES, "position"] for sign in ("", "-")]
REDS = Task(name="reds", keys=["position"], where={"color": "red"})
LIST = "star red solid, circle blue solid, star green empty, circle red dotted, cross red empty"

tasks = st.fixed_dictionaries(
    {
        "keys": st.lists(st.sampled_from(KEYS), min_size=1, max_size=3),
        "where": st.fixed_dictionaries(
            {}, optional={f: st.lists(st.sampled_from(v), min_size=1) for f, v in NAMES.items()}
        ),
        "distinct": st.sampled_from([None, "shape", "color", ["shape", "texture"]]),
        "first": st.none() | st.integers(1, 9),
    }
)


def column(batch, name, role="input"):
    return batch.layout[name][batch.layout.mask(role)].tolist()


def keys_of(batch, relation):
    """For each query that has any, the input items that stand in a relation to it."""
    mask = find_relations(relation)[0].mask(batch.layout)[0]
    return [(np.flatnonzero(keys) - 1).tolist() for keys in mask if keys.any()]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(tasks, min_size=1, max_size=3), st.booleans(), st.booleans(), st.integers(0, 99))
def test_random_tasks_give_the_plain_answers(fields, repeats, task_tokens, seed):
    named = [Task(name=f"task_{number}", **task) for number, task in enumerate(fields)]
    suite = Suite(tasks=named, repeats=repeats, task_tokens=task_tokens or len(named) > 1)
    assert Suite(**suite.model_dump(mode="json")) == suite
    batch, first = suite.sample(5, (1, 14), seed=seed), int(suite.task_tokens)
    layout = batch.layout
    for number, row in enumerate(map(plain.real, batch.tokens)):
        size = plain.prompt_size(suite, row)
        inputs = row[first : size - 1]
        items = [plain.unpack(suite, token) for token in inputs]
        places = plain.answer(suite, suite.tasks[batch.task[number]], items)
        assert row[size:] == [*row[:first], *(inputs[place] for place in places), row[size - 1]]
        assert (batch.answer_lengths[number], batch.row_sizes[number]) == (len(places), len(row))

        ranks = [places.index(place) if place in places else -1 for place in range(len(inputs))]
        assert layout["rank"][number, first : size - 1].tolist() == ranks
        assert layout["kept"][number, first : size - 1].tolist() == [rank >= 0 for rank in ranks]
        predicts = np.flatnonzero(layout.mask("predicting")[number]).tolist()
        assert predicts == list(range(size + first - 1, len(row) - (1 if suite.selects else 2)))
        is_step = layout.has_step[number]
        assert layout["step"][number, is_step].tolist() == list(range(len(places)))
        assert layout["next_label"][number, is_step].tolist() == [items[at][-1] for at in places]


def test_where_then_distinct_then_first():
    task = REDS.replace(keys=["-position"], distinct="texture", first=2)
    batch = Suite(tasks=[task]).parse(f"{LIST}, square blue dotted, square red empty")
    assert column(batch, "rank") == [-1, -1, -1, 1, -1, -1, 0]
    inputs = batch.meta.query("role == 'input'")
    assert inputs["rank"].isna().tolist() == (inputs["kept"] == 0).tolist()
    assert batch.meta.query("role != 'input'")["kept"].isna().all()


def test_a_function_may_repeat_and_skip_positions():
    @interp.register_task(returns="positions")
    def bounce(items):
        return [[2, -1, 0, 2] if red else [] for red in items["color"][:, 0] == 1]

    suite = Suite(tasks=[bounce])
    batch = suite.parse([LIST, "star blue solid"])
    assert batch.answer_lengths.tolist() == [3, 0]
    assert column(batch, "shape", "output") == [3, 3, 3]
    assert column(batch[0], "rank") == [1, -1, 0, -1, -1]
    assert keys_of(batch, "next_item") == [[2], [0], [2]]
    assert keys_of(batch, "not_yet_output") == [[0, 2], [0, 2], [2]]
    with pytest.raises(InputError, match="registered with returns='positions'"):
        Suite(tasks=[Task(name="bounce", keys=None)]).parse(LIST).tokens  # noqa: B018


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda position: position > 1, "whole numbers"),
        (lambda position: position / 1, "whole numbers"),
        (lambda position: position[:, 0], "whole numbers"),
        (lambda position: None, "whole numbers"),
        (lambda position: position + 1, "from 0 to 4"),
        (lambda position: position - 2, "from 0 to 4"),
        (lambda position: np.tile(position, 2), "at most 5"),
    ],
)
def test_bad_positions_are_refused(result, message):
    @interp.register_task(returns="positions")
    def broken(items):
        return result(items["position"])

    with pytest.raises(InputError, match=message):
        Suite(tasks=[broken]).parse(LIST).tokens  # noqa: B018


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"where": {"colour": "red"}}, "Did you mean 'color'"),
        ({"where": {"color": "Red"}}, "Did you mean 'red'"),
        ({"where": {"color": []}}, "name of a value"),
        ({"where": {"color": 1}}, "name of a value"),
        ({"where": "red"}, "Name features"),
        ({"where": ("color", "red")}, "Name features"),
        ({"distinct": "shapes"}, "Did you mean 'shape'"),
        ({"distinct": []}, "at least one"),
        ({"first": 0}, "first"),
        ({"first": True}, "number"),
        ({"returns": "positions"}, "Only a function"),
    ],
)
def test_a_bad_task_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        Suite(tasks=[Task(name="bad", keys=["position"], **fields)])


def test_a_file_gives_the_same_task(tmp_path):
    path = tmp_path / "reds.toml"
    path.write_text(
        '[[suite.tasks]]\nname = "reds"\nkeys = ["position"]\nwhere.color = ["red"]\nfirst = 2\n'
    )
    assert training.read_config(path).suite.tasks == (REDS.replace(first=2),)


def test_tasks_that_do_not_select_are_stored_and_checked_as_in_0_2():
    @interp.register_task
    def odd_last(items):
        return items["position"] % 2

    suite = Suite(tasks=["copy", odd_last])
    stored = [{"name": "copy", "keys": ["position"]}, {"name": "odd_last", "keys": None}]
    assert suite.model_dump(mode="json")["tasks"] == stored
    assert rule_checksums(suite) == {"odd_last": "02a48554754c39b0"}
    assert "kept" not in suite.sample(1, 3).meta


def test_a_checksum_tells_apart_answers_that_differ_only_in_length():
    def checksum(count):
        @interp.register_task(returns="positions")
        def head(items):
            return items["position"][:, :count]

        return rule_checksums(Suite(tasks=[head]))

    assert checksum(2) == checksum(2) != checksum(3)


def test_shuffled_labels_take_only_answers_that_ignore_the_input_order():
    Suite(tasks=[REDS.replace(keys=["shape", "texture"], first=2)], labels="shuffled")

    @interp.register_task(returns="positions")
    def smallest(items):
        return (25 * items["shape"] + 5 * items["color"] + items["texture"]).argmin(1)[:, None]

    @interp.register_task(returns="positions")
    def earliest(items):
        return items["position"][:, :1]

    Suite(tasks=[smallest], labels="shuffled")
    for task in (REDS, earliest):
        with pytest.raises(InputError, match="depend on the order of the input"):
            Suite(tasks=[task], labels="shuffled")


def test_a_dropped_item_is_in_no_relation_of_the_answer_and_is_no_candidate():
    task = Task(name="some", keys=["shape"], where={"color": "red"})
    batch = Suite(tasks=[task]).parse(LIST)
    assert keys_of(batch, "next_item") == keys_of(batch, "next_group_first") == [[3], [0], [4]]
    assert keys_of(batch, "not_yet_output") == [[0, 3, 4], [0, 4], [4]]
    assert batch.deciding_keys()["decided_by"].tolist() == ["first", "shape", "shape"]
    cut = Suite(tasks=[task.replace(first=2)]).parse(LIST)
    assert cut.deciding_keys()["candidates"].tolist()[1:] == [2]


@pytest.mark.parametrize("task", ["copy", REDS])
def test_a_step_reads_the_answer_only_where_it_tells_when_to_stop(task, make_model):
    model, selects = make_model(Suite(tasks=[task])), task == REDS
    with interp.ablate(model, "L0H0", where=lambda token: token["step"] == 0):
        assert ("uses the true answer" in model.intervention) == selects
    at_steps = interp.Relation("at_steps", lambda query, key: query["step"] >= 0)
    assert at_steps.uses_answer(model.suite) == selects
    predicting = interp.Relation("predicts", lambda query, key: query.has_role("predicting"))
    assert not predicting.uses_answer(model.suite)
    assert not find_relations("first_step")[0].uses_answer(model.suite)
    assert keys_of(model.suite.parse("star blue solid, cross blue empty"), "first_step") == [[0, 1]]
