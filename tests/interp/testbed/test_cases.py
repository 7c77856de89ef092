"""Every label is proved by an intervention on the finished model, on sequences of its own."""

import numpy as np
import plain
import pytest
import torch

import interp
from interp.testbed import cases
from interp.testbed.constructed import written_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=cases.NAMES)
def case(request):
    return cases.make_case(request.param, seed=1)


def sample(case, task):
    return case.model.suite.sample(150, cases.LENGTH, task=task, seed=77)


def right_steps(model, batch):
    steps = interp.evaluate_tokens(model, batch)
    return (steps[["item_accuracy", "label_accuracy"]] == 1).all(axis=1).mean()


def members(case, trap):
    return [part for part, name in case.traps["parts"].items() if name == trap]


def answer_logits(model, batch):
    return model(batch)[batch.mask("predicting")]


def test_the_grafts_leave_the_logits_as_they_were(case):
    if case.name in cases._TRAINED:
        base = interp.load(cases._TRAINED[case.name][0])
    else:
        base = written_model(case.model.suite, 1)
    batch = base.suite.sample(10, (1, 12))
    expected = answer_logits(base, batch).float()
    torch.testing.assert_close(answer_logits(case.model, batch), expected, atol=0.02, rtol=1e-3)


def test_used_parts_are_needed_and_all_the_unused_can_go_at_once(case):
    model, twins = case.model, members(case, "twin")
    for task, used in case.used["parts"].items():
        batch = sample(case, task)
        intact = right_steps(model, batch)
        assert intact > 0.8
        with interp.ablate(model, [part for part in used if used[part] is False]):
            assert right_steps(model, batch) > intact - 0.02
        for part in (part for part in used if used[part]):
            with interp.ablate(model, twins if part in twins else part):
                assert right_steps(model, batch) < intact - 0.05, (task, part)


def test_each_trap_is_what_it_says(case):
    model, batch = case.model, case.model.suite.sample(8, cases.LENGTH)
    intact, (loud, counter) = answer_logits(model, batch), members(case, "cancelling")
    for harmless in [*members(case, "twin"), [loud, counter], *members(case, "unread head")]:
        with interp.ablate(model, harmless):
            torch.testing.assert_close(answer_logits(model, batch), intact, atol=0.02, rtol=1e-3)
    written = interp.logit_attribution(model, batch).groupby("component")["mean"].mean()
    assert set(written.abs().nlargest(2).index) == {loud, counter}
    assert written[loud] == pytest.approx(-written[counter], rel=1e-3)

    maps = interp.attention_maps(model, batch)
    patterns = dict(zip(maps.heads, maps.patterns, strict=True))
    (unread,) = members(case, "unread head")
    used = [head for head in patterns if any(truth[head] for truth in case.used["parts"].values())]
    assert any(np.allclose(patterns[unread], patterns[head], atol=1e-4) for head in used)


def test_features_are_used_or_not_as_labelled(case):
    model, suite, rng = case.model, case.model.suite, np.random.default_rng(0)
    for task, used in case.used["features"].items():
        batch = sample(case, task)
        intact = right_steps(model, batch)
        for field, (feature, is_used) in enumerate(used.items()):
            other = batch.tokens.clone()
            for row, pos in (other >= plain.n_special(suite)).nonzero().tolist():
                values = list(plain.unpack(suite, int(other[row, pos])))
                values[field] = int(rng.integers(suite.vocab.field_sizes[feature]))
                other[row, pos] = plain.pack(suite, values)
            keys = model.run_with_cache(other, names_filter=case.site)[1][case.site]
            with model.hooks([(case.site, lambda _, hook, keys=keys: keys)]):
                cost = intact - right_steps(model, batch)
            assert is_used is None or (cost > 0.05 if is_used else cost < 0.02), (task, feature)


def test_the_unread_features_are_written_clearly(case):
    acts = interp.collect(
        case.model, sample(case, next(iter(case.used["features"]))), case.site, "input"
    )
    for feature in ("texture", "label"):
        assert interp.probe(acts, feature, baselines=[])["accuracy"].item() == 1


def test_a_seed_moves_the_traps():
    assert len({str(cases.make_case("written", seed).traps) for seed in range(3)}) == 3
