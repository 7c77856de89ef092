from contextlib import nullcontext

import pandas as pd
import pytest

import interp


def centred_color_logits(model, batch):
    """The mean over each row's predictions of the right color's logit, less the mean logit."""
    logits, lines = model.suite.split_logits(model(batch).detach())["color"], []
    for line in batch.meta.dropna(subset="next_color").itertuples():
        own = logits[line.row, line.pos]
        lines.append((line.task, line.row, float(own[line.next_color] - own.mean())))
    table = pd.DataFrame(lines, columns=["task", "row", "logit"])
    return table.groupby(["task", "row"])["logit"].mean().groupby("task").mean()


@pytest.mark.parametrize("edited", [False, True])
def test_the_components_sum_to_the_logit(model, batch, small_chunks, edited):
    hooks = [("blocks.0.hook_resid_mid", lambda resid, hook: resid.flip(-1))]
    with model.hooks(hooks) if edited else nullcontext():
        parts = interp.logit_attribution(model, batch).query("field == 'color'")
        expected = centred_color_logits(model, batch)
    assert parts.groupby("task")["mean"].sum().to_dict() == pytest.approx(
        expected.to_dict(), abs=1e-5
    )
    assert ("edits" in set(parts["component"])) == edited


def test_an_ablated_head_is_credited_with_nothing(model, batch):
    with interp.ablate(model, "L1H2"):
        sizes = interp.logit_attribution(model, batch).groupby("component")["mean"].max()
    assert sizes.index[sizes == 0].tolist() == ["L1H2"]


@pytest.mark.parametrize("norm", ["post", "pre"])
def test_a_head_zeroed_at_its_result_is_credited_as_if_ablated(make_model, batch, norm):
    def zero(result, hook):
        result[:, :, 2] = 0

    model = make_model(norm=norm)
    with interp.ablate(model, "L1H2"):
        expected = interp.logit_attribution(model, batch)
    model.set_use_attn_result(True)
    with model.hooks([("blocks.1.attn.hook_result", zero)]):
        parts = interp.logit_attribution(model, batch)
    assert not parts.query("component == 'L1H2'")["mean"].any()
    assert parts["mean"].tolist() == pytest.approx(expected["mean"].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("site", "later"),
    [
        ("blocks.0.hook_resid_mid", ["L0MLP", "L1H0", "L1H1", "L1H2", "L1H3", "L1MLP"]),
        ("blocks.1.hook_resid_mid", ["L1MLP"]),
        ("blocks.1.hook_resid_post", []),
    ],
)
def test_the_lens_is_the_model_with_later_components_zeroed(model, batch, site, later):
    lens = interp.logit_lens(model, batch).query("site == @site and metric == 'log_prob'")
    with interp.ablate(model, later) if later else nullcontext():
        expected = interp.evaluate(model, batch).groupby("task")["log_prob"].mean()
    assert lens.groupby("task")["mean"].sum().to_dict() == pytest.approx(
        expected.to_dict(), abs=1e-4
    )
