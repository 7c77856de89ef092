"""Each method must find the constructed model's circuit, and nothing else."""

import pytest

import interp

pytestmark = pytest.mark.slow

CIRCUIT = {"L0H0", "L0MLP", "L1H1"}


@pytest.fixture(scope="module", params=[0, 1])
def model(request):
    return interp.constructed_model(seed=request.param)


@pytest.fixture(scope="module")
def batch(model):
    return model.suite.sample(20, (3, 12))


def found(effects, metric, above):
    """The components whose effect passes `above`. All others must have next to none."""
    sizes = (
        effects[effects["metric"] == metric]
        .groupby("component")["mean"]
        .agg(lambda means: means.abs().max())
    )
    assert len(sizes) > 1 and sizes.notna().all(), sizes
    assert (sizes[sizes <= above] < above / 10).all(), sizes
    return set(sizes.index[sizes > above])


def test_it_does_its_tasks_at_every_length(model):
    batch = model.suite.sample(64, (1, 16), even_lengths=True)
    assert interp.evaluate(model, batch, "free")["exact"].all()


def test_the_decoys_are_active(model, batch):
    for decoy in ("L0H1", "L1H0", "L1MLP"):
        assert interp.collect(model, batch, decoy).values.std(axis=0).max() > 0.05


def test_head_scores(model, batch):
    scores = interp.score_heads(model, batch, ["task_token", "eos", "self", "next_item"])
    strong = scores[scores["mean"] > scores["uniform"] + 0.2]
    assert set(zip(strong["head"], strong["relation"], strict=True)) == {
        ("L0H0", "task_token"),
        ("L1H1", "next_item"),
    }
    assert len(strong) == 4
    assert strong["mean"].min() > 0.999


@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
@pytest.mark.parametrize("mode", ["teacher", "rollout"])
def test_ablation(model, batch, method, mode):
    effects = interp.ablation_effects(model, batch, mode=mode, method=method)
    assert found(effects, "label_accuracy", above=0.1) == CIRCUIT
    assert set(effects.query("metric == 'exact'")["baseline"]) == {1}


def test_attention_masks(model, batch):
    def exact():
        return interp.evaluate(model, batch, "rollout")["exact"].mean()

    with (
        interp.keep_only(model, "L0H0", "task_token"),
        interp.keep_only(model, "L1H1", "next_item"),
    ):
        assert exact() == 1
    with interp.knock_out(model, "L1H1", "next_item"):
        assert exact() == 0


def test_patching_the_task(model, batch):
    pairs = model.suite.pairs(batch, "task")
    assert found(interp.patching_effects(model, pairs), "base_accuracy", 0.1) == CIRCUIT


def test_patching_a_feature_finds_only_the_head_that_copies(model, batch):
    effects = interp.patching_effects(model, model.suite.pairs(batch, "color"))
    assert found(effects, "log_prob_diff", above=1) == {"L1H1"}
    assert set(effects.query("component == 'L1H1' and metric == 'source_accuracy'")["mean"]) == {1}


@pytest.mark.parametrize(
    ("receiver", "senders"),
    [
        ("logits", {"L1H1"}),
        ("L1H1.q", {"L0MLP"}),
        ("L1H1.k", set()),
        ("L1H1.v", set()),
        ("L1H0", set()),
        ("L0MLP", {"L0H0"}),
    ],
)
def test_path_patching_the_task(model, batch, receiver, senders):
    before = ["L0H0", "L0H1"] + ["L0MLP"] * (receiver != "L0MLP")
    sites = before + ["L1H0", "L1H1", "L1MLP"] * (receiver == "logits")
    effects = interp.patching_effects(model, model.suite.pairs(batch, "task"), sites, to=receiver)
    assert found(effects, "base_accuracy", above=0.1) == senders


def test_attribution(model, batch):
    assert found(interp.logit_attribution(model, batch), "logit", above=1) == {"L1H1"}


def test_the_logit_lens_has_the_answer_only_after_the_last_attention(model, batch):
    lens = interp.logit_lens(model, batch).query("metric == 'accuracy'")
    is_after = lens["site"].str.startswith("blocks.1")
    assert set(lens["mean"][is_after]) == {1}
    assert lens["mean"][~is_after].max(skipna=False) < 0.4
