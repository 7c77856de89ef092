import numpy as np
import pytest
import torch
from scipy import stats

import training
from training.data import training_batches


def batches(**recipe):
    config = training.Config(recipe=recipe)
    return training_batches(config, config.suite)


def test_the_paper_reads_one_dataset_in_order_whatever_the_seed():
    config = training.Config(recipe={"name": "paper", "dataset_size": 200})
    draw, other = (training_batches(config.replace(seed=seed), config.suite) for seed in (0, 1))
    first = draw(0)
    assert torch.equal(first.tokens, other(0).tokens)
    assert first.task.tolist() == [pair % 6 for pair in range(128)]
    assert len(set(first.sequence)) == 22
    assert len(set(first.lengths)) > 5

    assert (first.sequences.lengths.min(), first.sequences.lengths.max()) == (5, 50)
    (short,) = np.nonzero(first.sequences.lengths <= 25)
    read = np.concatenate([draw(step).sequence for step in range(12)])[::6]
    assert read[: 2 * len(short)].tolist() == [*short, *short]


def test_fresh_batches_keep_the_papers_distribution():
    draw = batches()
    drawn = [draw(step) for step in range(400)]
    assert torch.equal(drawn[7].tokens, draw(7).tokens)
    lengths = np.bincount([batch.lengths[0] for batch in drawn])[5:]
    firsts = np.concatenate([batch.sequences.items[:, 0] for batch in drawn])
    assert len(lengths) == 21
    assert min(stats.chisquare(each).pvalue for each in (lengths, np.bincount(firsts))) > 1e-3
    tasks = np.bincount(np.concatenate([batch.task for batch in drawn]))
    assert tasks / tasks.sum() == pytest.approx([1 / 6] * 6, abs=0.005)


def test_crowded_sequences_have_closer_labels_and_larger_groups():
    def measure(fraction):
        batch = batches(crowded_fraction=fraction, lengths=(10, 10), batch_size=500)(0)
        items, labels = batch.sequences.items, batch.sequences.labels.astype(int)
        assert (np.diff(labels) > 0).all()
        assert all(len(set(row)) == 10 for row in items)
        assert set(labels.flat) == set(range(50))
        return np.ptp(labels, axis=1).mean(), np.mean([np.bincount(r // 25).max() for r in items])

    (wide, small), (narrow, large) = measure(0), measure(1)
    assert narrow < 20 < 35 < wide
    assert large > small + 1.5


def test_excerpts_are_short_valid_lists_whose_steps_are_close_calls():
    def share_of_steps_to_the_next_texture(fraction):
        batch = batches(excerpt_fraction=fraction, lengths=(8, 8), batch_size=1_200)(0)
        assert set(batch.lengths) == {8}
        assert (np.diff(batch.sequences.labels.astype(int)) > 0).all()
        assert all(len(set(items)) == 8 for items in batch.sequences.items.tolist())
        outputs = batch.meta.query("task == 'sort_shape' and role == 'output'")
        return (outputs["next_item"] - outputs["item"] == 1).mean()

    # Of 125 items, the next one is among 7 others in 6% of random lists.
    assert share_of_steps_to_the_next_texture(0) == pytest.approx(7 / 124, abs=0.02)
    assert share_of_steps_to_the_next_texture(1) > 0.12


def test_clustered_labels_put_close_rivals_behind_wide_gaps_and_favour_no_label():
    def labels(fraction):
        batch = batches(clustered_fraction=fraction, lengths=(6, 6), batch_size=4_000)(0)
        return batch.sequences.labels.astype(int)

    def hard_steps(drawn):
        gaps = np.diff(drawn)
        assert (gaps > 0).all()
        return ((gaps[:, :-1] > 8) & (gaps[:, 1:] == 1)).mean()

    clustered = labels(1)
    assert hard_steps(clustered) > 1.5 * hard_steps(labels(0)) > 0
    counts = np.bincount(clustered.flat, minlength=50)
    assert counts == pytest.approx([4_000 * 6 / 50] * 50, rel=0.15)
