import numpy as np
import pandas as pd
import pytest

import interp
from interp import InputError

EDITS = {
    "sorted": lambda batch: batch.meta.sort_values("pos", inplace=True),
    "cut": lambda batch: batch.meta.dropna(subset="shape", inplace=True),
    "no column": lambda batch: batch.meta.pop("role"),
    "value": lambda batch: batch.meta.iloc.__setitem__((1, 0), 3),
    "token": lambda batch: batch.tokens[0, 1].add_(1),
    "padding": lambda batch: batch.tokens[batch.lengths.argmin(), -1].add_(1),
}


@pytest.mark.filterwarnings("ignore:The inplace keyword")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_place_is_refused_whole_sliced_and_paired(model, batch, edit):
    source = model.suite.pairs(batch, "label").source
    EDITS[edit](batch)
    for use in [
        lambda: interp.collect(model, batch, "hook_embed"),
        lambda: batch[[0, batch.lengths.argmin()]],
        lambda: model.suite.pairs(batch, "task"),
        lambda: interp.Pairs(batch, source, "label"),
        lambda: interp.Pairs(source, batch, "label"),
    ]:
        with pytest.raises(InputError, match="in place"):
            use()


def test_a_source_that_is_edited_after_pairing_is_refused(model, batch):
    pairs = model.suite.pairs(batch, "label")
    pairs.source.tokens[0, 1] += 1
    with pytest.raises(InputError, match="in place"):
        interp.patching_effects(model, pairs)


def test_an_added_column_reaches_slices_and_activations(model, batch):
    batch.meta["mine"] = pd.Categorical(100 * batch.meta["row"] + batch.meta["pos"])
    meta = interp.collect(model, batch[[20, 2, 20]], "hook_embed", "input").meta
    expected = np.array([2000, 200, 2000])[meta["row"]] + meta["pos"]
    assert meta["mine"].tolist() == expected.tolist()


def test_meta_follows_the_tokens_through_an_edit_and_back(batch):
    before, original = batch.meta.copy(), batch.tokens.clone()
    batch.tokens[0, 1] = original[0, 2]
    assert batch.meta["label"][1] == before["label"][2]
    batch.tokens.copy_(original)
    assert batch[:].meta.equals(before)
    assert batch.meta.equals(before)


def test_a_typed_sequence_may_end_with_a_full_stop():
    suffix = interp.Feature(name="suffix", values=["Jr.", "Jr", "Sr"])
    suite = interp.Suite(features=[suffix], tasks=["copy"])
    expected = {"Jr, Sr.": [1, 2], "Sr 1, Jr 4 . ": [2, 1], "Sr, Jr.": [2, 0], "Sr, Jr..": [2, 0]}
    for text, items in expected.items():
        assert suite.parse(text).sequences.items.tolist() == [items]
