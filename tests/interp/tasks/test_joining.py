import plain
import pytest
import torch

import interp
from interp import Feature, InputError, Suite, Task


def test_joined_batches_keep_their_rows_and_added_columns():
    suite = Suite()
    first, second = suite.sample(2, 3, task="copy"), suite.sample(3, (4, 7), seed=1)[2:7]
    second.meta["mine"] = second.meta["pos"] * 2
    both = first + second
    rows = [*map(plain.real, first.tokens), *map(plain.real, second.tokens)]
    assert list(map(plain.real, both.tokens)) == rows
    assert both.meta.query("row < 2")["mine"].isna().all()
    assert both[2:].meta["mine"].tolist() == second.meta["mine"].tolist()


def test_a_sequence_in_both_batches_gets_one_number():
    batch = Suite().sample(3, 4, task="copy")
    again = Suite().parse(batch.texts[1].replace("copy", "reverse"))
    assert (batch + again).sequence.tolist() == [0, 1, 2, 1]


@pytest.mark.parametrize(
    ("other", "message"), [(Suite(n_labels=9).sample(1, 2), "other n_labels"), (1, "another batch")]
)
def test_only_batches_of_one_suite_join(other, message):
    with pytest.raises(InputError, match=message):
        Suite().sample(1, 2) + other


def test_texts_parse_back_even_if_features_share_values(other_suite):
    features = [Feature(name=name, values=["1", "low"]) for name in ("size", "weight")]
    sharing = Suite(features=features, tasks=[Task(name="a: b", keys=["size"]), "copy"])
    for suite in (other_suite, sharing, interp.Suite(tasks=["copy"], task_tokens=False)):
        batch = suite.sample(5, (1, 4))
        assert torch.equal(suite.parse(batch.texts).tokens, batch.tokens)
