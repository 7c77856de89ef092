"""`explain` must name a planted fault, and its tables must agree with plain hooks."""

from contextlib import nullcontext

import changed
import numpy as np
import pandas as pd
import pytest
import torch
from variants import MIXTURES, VARIANTS

import interp
from interp import InputError
from interp.analyses.explain.mistakes import describe_step, due_places

FIVE = (
    "star green solid, circle orange solid, square blue striped, circle red solid, "
    "cross purple solid"
)

ARCHITECTURES = {"post-norm": {}} | {name: VARIANTS[name] for name in MIXTURES}


@pytest.fixture
def known():
    return interp.constructed_model().requires_grad_(False)


@pytest.fixture
def rows(known):
    return known.suite.sample(2, (5, 7), seed=1)


def first_wrong_item(model, rows):
    """In row 3. These faults may spoil the task token before it too."""
    steps = interp.evaluate_tokens(model, rows).query("row == 3")
    return int(steps.query("item_accuracy < 1 or label_accuracy < 1")["step"].min())


def blind_the_task_reader(model):
    model.blocks[0].attn.W_K[0] = 0


def turn_the_task_reader_away(model):
    model.blocks[0].attn.W_Q[0] *= -1


def blind_the_copier(model):
    model.blocks[1].attn.W_Q[1] = 0


def mute_the_copier(model):
    model.blocks[1].attn.W_V[1] = 0


def let_a_decoy_be_heard(model):
    attn = model.blocks[1].attn
    attn.W_O[0], attn.W_V[0] = attn.W_O[1], -30 * attn.W_V[1]


def shift_the_labels(model):
    labels = model.suite.vocab.fields["label"]
    model.W_U[:, labels] = model.W_U[:, labels].roll(1, dims=1)


@pytest.mark.parametrize(
    ("fault", "head", "repairs"),
    [
        (blind_the_task_reader, "L0H0", ["rest", "remind"]),
        (turn_the_task_reader_away, "L0H0", ["remind"]),
        (blind_the_copier, "L1H1", ["redirect"]),
        (let_a_decoy_be_heard, "L1H0", ["silence", "rest", "remind"]),
    ],
)
def test_a_planted_fault_is_named_and_its_repair_holds(known, rows, fault, head, repairs):
    fault(known)
    explanation = interp.explain(known, rows, row=3, step=first_wrong_item(known, rows))
    assert (explanation.head, explanation.repair in repairs) == (head, True)
    assert explanation.uses_answer == (repairs == ["redirect"])
    assert ("uses the true answer" in explanation.verdict) == explanation.uses_answer

    before = interp.evaluate_tokens(known, rows, "rollout").set_index(["row", "step"])
    with explanation.repaired(known):
        after = interp.evaluate_tokens(known, rows, "rollout").set_index(["row", "step"])
    scores = ["item_accuracy", "label_accuracy"]
    assert before.loc[(3, explanation.step), scores].min() < 1
    assert after.loc[(3, explanation.step), scores].tolist() == [1, 1]
    assert ("uses the true answer" in after["intervention"].iloc[0]) == explanation.uses_answer
    pd.testing.assert_frame_equal(after.drop(3)[scores], before.drop(3)[scores])


@pytest.mark.parametrize("fault", [mute_the_copier, shift_the_labels])
def test_it_says_when_no_head_mends_the_step(known, rows, fault):
    fault(known)
    explanation = interp.explain(known, rows, row=3)
    assert (explanation.head, explanation.repair, explanation.uses_answer) == (None, None, None)
    assert "No single head's repair mends it" in str(explanation)
    with pytest.raises(InputError, match="Name a head"):
        explanation.repaired(known)


@pytest.mark.parametrize(("layer", "head"), [(0, 0), (1, 1)])
def test_restoring_mends_the_broken_head_and_no_later_one(known, rows, layer, head):
    broken = known.copy()
    broken.blocks[layer].attn.W_O[head] = 0
    repairs = interp.explain(broken, rows, row=3, healthy=known).repairs
    assert repairs.query("repair == 'restore' and mends")["head"].tolist() == [f"L{layer}H{head}"]
    assert repairs["repair"][0] == "restore"


def test_a_broken_head_of_a_shipped_model_is_named(trained):
    broken = trained.copy().requires_grad_(False)
    broken.blocks[1].attn.W_Q[1] = 0
    assert interp.explain(broken, broken.suite.sample(1, 10), row=4).head == "L1H1"


def silence_row_3(z, hook):
    z[3, :, 1] = 0


@pytest.mark.parametrize(
    ("intervention", "head"),
    [
        (lambda model, rows: interp.ablate(model, "L0H0"), "L0H0"),
        (lambda model, rows: interp.knock_out(model, "L1H1", "next_item"), "L1H1"),
        (lambda model, rows: interp.patch(model, model.suite.pairs(rows, "task"), "L0H0"), "L0H0"),
        (lambda model, rows: model.hooks([("blocks.1.attn.hook_z", silence_row_3)]), "L1H1"),
    ],
)
def test_under_an_intervention_the_head_that_it_harms_is_named(known, rows, intervention, head):
    with intervention(known, rows):
        explanation = interp.explain(known, rows, row=3, step=first_wrong_item(known, rows))
        assert explanation.intervention == known.intervention
        with explanation.repaired(known):
            tokens = interp.evaluate_tokens(known, rows, "rollout").set_index(["row", "step"])
    assert (explanation.head, explanation.repair) == (head, "restore")
    assert tokens["label_accuracy"][3, explanation.step] == 1


@pytest.mark.parametrize("variant", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_tables_agree_with_plain_hooks(make_model, other_suite, variant):
    model = make_model(other_suite, **{"heads": (1, 2)} | variant).requires_grad_(False)
    batch, vocab = model.suite.sample(2, (4, 6), seed=1), model.suite.vocab
    explanation = interp.explain(model, batch, row=2, step=2)
    meta = batch[2].meta
    (pos,), (wanted_key,) = meta.query("step == 2").index, meta.query("rank == 2").index[:1]
    tokens, wanted = batch.tokens[2:3, : pos + 1], batch.tokens[2, pos + 1]
    is_item = tokens[0] >= vocab.first_item

    def probability(logits):
        return vocab.log_probs(logits[0, pos], wanted).sum().exp().item()

    logits, cache = model.run_with_cache(tokens)
    assert explanation.steps["probability"][2] == pytest.approx(probability(logits), rel=1e-3)
    pattern, looked = cache["pattern", 0][0, 0, pos], explanation.attention.query("head == 'L0H0'")
    assert looked["attention"].to_numpy() == pytest.approx(pattern.numpy(), abs=1e-5)
    assert looked.query("is_wanted")["token"].tolist() == [explanation.wanted]

    def only(keys):
        return pattern * keys / (pattern * keys).sum()

    patterns = {
        "silence": 0 * pattern,
        "rest": only(~is_item),
        "remind": only(tokens[0] < vocab.eos),
        "sharpen": only(pattern == pattern.max()),
        "redirect": pattern * ~is_item + torch.eye(pos + 1)[wanted_key] * pattern[is_item].sum(),
    }
    repairs = explanation.repairs.query("head == 'L0H0'").set_index("repair")
    for name, repaired in patterns.items():

        def put(attention, hook, repaired=repaired):
            attention[0, 0, pos] = repaired

        logits = model.run_with_hooks(tokens, fwd_hooks=[("blocks.0.attn.hook_pattern", put)])
        assert repairs["probability"][name] == pytest.approx(probability(logits), rel=1e-3)

    # With every other part and every norm's scale held, zeroing a head removes just what it added.
    def hold(activation, hook):
        held = cache[hook.name].clone()
        if hook.name == "blocks.0.attn.hook_z":
            held[:, :, 0] = 0
        return held

    held = [name for name in cache if name.endswith(("hook_z", "hook_mlp_out", "hook_scale"))]
    without = model.run_with_hooks(tokens, fwd_hooks=[(name, hold) for name in held])[0, pos]
    added = explanation.added.query("component == 'L0H0'").set_index("field")["margin"]
    for line in explanation.fields.itertuples():
        units = [vocab.unit_names.index((line.field, value)) for value in (line.rival, line.wanted)]
        left = without[units].diff().item()
        assert added[line.field] == pytest.approx(line.margin - left, abs=1e-3)


def test_a_mere_flip_mends_only_without_confidence(known, rows):
    blind_the_copier(known)
    known.W_U.div_(10)
    assert "nearest is redirect of L1H1" in interp.explain(known, rows, row=3, step=0).verdict
    assert interp.explain(known, rows, row=3, step=0, confidence=0).head is not None


def test_a_right_row_gets_its_least_probable_step_and_no_repair(trained):
    batch = trained.suite.sample(1, 6, task="sort_color")
    explanation = interp.explain(trained, batch)
    log_probs = trained.suite.vocab.log_probs(trained(batch)[0, :-1], batch.tokens[0, 1:]).sum(-1)
    assert explanation.step == log_probs[7:].argmin() - 1  # position 7 predicts the task token
    assert explanation.right and explanation.repairs.empty and explanation.head is None
    assert "No step of this row is wrong" in " ".join(str(explanation).split())


def test_changed_code_is_run_as_it_is_and_not_split_into_parts(model, batch):
    changed.subclassed_model(model)
    explanation = interp.explain(model, batch[:2], row=1)
    tokens, logits = batch[1].tokens[0], model(batch[1]).detach()[0]
    expected = model.suite.vocab.log_probs(logits[:-1], tokens[1:]).sum(-1)[len(tokens) // 2 - 1 :]
    assert np.log(explanation.steps["probability"]).tolist() == pytest.approx(expected, abs=1e-3)
    assert explanation.added.empty and "code was changed" in str(explanation)


def test_users_names_stay_text_and_fit_the_page(make_model):
    names = ["<b>[bold]x</b>", "</script>", "$a$ & " + "long" * 30, "宽" * 50]
    task = interp.Task(name="<i>[red]first", keys=["<u>f"])
    features = [interp.Feature(name="<u>f", values=names)]
    model = make_model(interp.Suite(features=features, tasks=[task], task_tokens=False), heads=[2])
    explanation = interp.explain(model, model.suite.sample(1, 4), step=3)
    text, page = str(explanation), explanation._repr_html_()
    assert max(len(line) + line.count("宽") for line in text.splitlines()) <= 80
    assert "<i>[red]first" in text and "remind" not in text
    assert "&lt;u&gt;f" in page and "&lt;i&gt;[red]first" in page
    assert not any(tag in page for tag in ("<b>", "<i>", "<u>", "</script>"))


def test_mistakes_are_named(model, batch, known):
    for options, message in [
        ({"row": 24}, "from 0 to 23"),
        ({"row": -1}, "at least 0"),
        ({"step": 9}, "Row 0 has no step 9"),
        ({"confidence": 90}, "below 1"),
        ({"healthy": known}, "another suite or architecture"),
        ({"healthy": "six-task"}, "Pass a model"),
    ]:
        with pytest.raises(InputError, match=message):
            interp.explain(model, batch, **options)
    rng = torch.Generator()
    model.add_hook("hook_embed", lambda x, hook: x + torch.randn(x.shape, generator=rng))
    with pytest.raises(InputError, match="each time it runs"):
        interp.explain(model, batch)


@pytest.mark.parametrize(
    ("off", "text", "words"),
    [
        ([], "sort_color: circle orange solid 44", "fails to stop"),
        (["L1H1"], f"reverse: {FIVE}", "stops too soon"),
        (["L0H0"], f"reverse: {FIVE}", "should open with its task"),
    ],
)
def test_the_first_mistake_is_explained_whatever_it_is(trained, off, text, words):
    with interp.ablate(trained, off) if off else nullcontext():
        explanation = interp.explain(trained, text)
        said = trained.to_str_tokens(trained.generate(text))
    wanted = trained.to_str_tokens(trained.suite.parse(text).tokens[0])
    pos = next(pos for pos, token in enumerate(said) if token != wanted[pos])
    assert (explanation.predicted, explanation.wanted) == (said[pos], wanted[pos])
    assert explanation.step == pos - len(wanted) // 2 - 1
    assert words in explanation.summary and not explanation.repairs.empty


@pytest.mark.parametrize(
    ("written", "mistakes"),
    [
        ("tabcdef.", {}),
        ("tacdef.", {"c": "skips"}),
        ("tacbdef.", {"c": "skips", "b": "goes back"}),
        ("tafbcde.", {"f": "skips", "b": "fails to stop"}),
        ("tabxdef.", {"x": "with the wrong label"}),
        ("tababcdef.", {"a": "goes back", "b": "goes back"}),
        ("tabc.", {".": "stops too soon"}),
        ("uabcdef.", {"u": "should open"}),
        ("tabudef.", {"u": "a task token"}),
    ],
)
def test_a_slip_is_one_mistake_and_has_its_name(known, written, mistakes):
    vocab = known.suite.vocab
    ids = {name: vocab.item_tokens(item, 0) for item, name in enumerate("abcdef")}
    ids |= {"t": 1, "u": 2, ".": vocab.eos, "x": ids["c"] + 1}
    answer = [ids[name] for name in "tabcdef."]
    places = due_places(answer, [ids[name] for name in written])
    found = [
        (name, describe_step(vocab, answer, place, ids[name]))
        for name, place in zip(written, places, strict=True)
        if ids[name] != answer[place]
    ]
    assert [name for name, _ in found] == list(mistakes)
    assert all(mistakes[name] in sentence for name, sentence in found)


def test_a_mistake_that_the_unchanged_model_makes_too_is_not_left_to_the_ablation(trained):
    both = "sort_color: pentagon red dotted #6, circle purple dashed #18, cross red dashed #30"
    assert not interp.evaluate(trained, trained.suite.parse(both), "free")["exact"][0]
    ablated_only = "sort_shape: square red dotted, square blue empty, square red solid"
    with interp.ablate(trained, "L1H2"):
        shared, caused = (interp.explain(trained, text) for text in (both, ablated_only))
    assert (shared.right, caused.right) == (False, False)
    assert (shared.healthy_is_wrong, caused.healthy_is_wrong) == (True, False)
    assert "wrong too" in " ".join(str(shared).split())
