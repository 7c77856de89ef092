import pytest
from small_runs import tiny, train

import interp
from training import measures


@pytest.mark.parametrize("is_hooked", [False, True])
def test_scoring_in_parts_gives_the_means_of_the_whole(make_model, monkeypatch, is_hooked):
    config = tiny().replace(test_rows=22, decoded_rows=22)
    model, sizes = make_model(config.suite), []
    batch = model.suite.sample(11, (5, 8), even_lengths=True, purpose="test")
    rows, tokens = interp.evaluate(model, batch), interp.evaluate_tokens(model, batch)
    if is_hooked:
        model.add_hook("hook_embed", lambda embed, hook: sizes.append(embed[..., 0].numel()))
    monkeypatch.setattr(measures, "TOKENS_PER_DECODING", 150)

    metrics, scores = measures.final_scores(model, config)
    assert max(sizes, default=0) <= 150
    assert (len(sizes) > 1) == is_hooked
    for task, mean in rows.groupby("task")["item_accuracy"].mean().items():
        assert metrics["longer"]["teacher"][task]["item_accuracy"] == pytest.approx(mean, abs=1e-6)
    for by, table in {"length": rows, "step": tokens}.items():
        expected = table.groupby(["task", by], sort=False)["label_accuracy"].mean()
        lines = scores.query("lengths == 'longer' and mode == 'teacher' and by == @by")
        assert list(zip(lines["task"], lines["at"], strict=True)) == expected.index.tolist()
        assert lines["label_accuracy"].to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-4)


def test_a_model_without_labels_is_recorded_with_no_score_for_them(tmp_path):
    config = tiny(steps=2, keep="best")
    train(config.replace(architecture=config.architecture.replace(encoding="rope")), out=tmp_path)
    runs = interp.Runs(tmp_path)
    for table in (runs.metrics, runs.curves, runs.scores):
        assert table["label_accuracy"].dtype == float
        assert table["label_accuracy"].isna().all()
        assert table["item_accuracy"].notna().all()
