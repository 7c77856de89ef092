import inspect
from functools import partial

import pytest
import torch
import transformer_lens

import interp

close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
TARGETS = [
    (None, False, "blocks.1.hook_resid_post"),
    (0, False, "blocks.0.hook_resid_pre"),
    (1, False, "blocks.1.hook_resid_pre"),
    (1, True, "blocks.1.hook_resid_mid"),
]


@pytest.fixture
def cache(model, batch):
    return model.run_with_cache(batch.tokens)[1]


@pytest.mark.parametrize(("layer", "mlp_input", "stream"), TARGETS)
@pytest.mark.parametrize("pos_slice", [None, 3, (2, 6)])
def test_stacks_sum_to_the_stream(cache, layer, mlp_input, stream, pos_slice):
    at = pos_slice if isinstance(pos_slice, int) else slice(*pos_slice or [None])
    options = {
        "layer": layer,
        "mlp_input": mlp_input,
        "pos_slice": pos_slice,
        "return_labels": True,
    }
    for stack, labels in (
        cache.decompose_resid(**options),
        cache.get_full_resid_decomposition(**options),
        cache.get_full_resid_decomposition(expand_neurons=False, apply_ln=True, **options),
    ):
        assert len(stack) == len(labels) == len(set(labels))
        assert "edits" not in labels  # that row would make up for any wrong part
        close(stack.sum(0), cache[stream][:, at])
    close(cache.accumulated_resid(**options)[0][-1], cache[stream][:, at])


def test_a_components_row_is_what_removing_it_takes_away_with_all_else_frozen(model, batch, cache):
    frozen = [n for n in cache if n.endswith(("scale", "mlp_out", "1.hook_attn_out"))]
    with (
        model.hooks([(name, lambda _, hook: cache[hook.name]) for name in frozen]),
        interp.ablate(model, "L0H0"),
    ):
        without = model(batch.tokens, stop_at_layer=2)
    stack, labels = cache.stack_head_results(return_labels=True)
    assert labels == ["L0H0", "L1H0", "L1H1", "L1H2", "L1H3"]
    close(stack[0], cache["resid_post", 1] - without)


def test_heads_and_neurons_sum_to_their_sublayers(model, cache):
    attention, labels = cache.decompose_resid(mode="attn", incl_embeds=False, return_labels=True)
    assert (
        labels
        == cache.decompose_resid_labels(mode="attn", incl_embeds=False)
        == ["0_attn_out", "1_attn_out"]
    )
    close(cache.stack_head_results()[1:].sum(0), attention[1])
    close(cache.stack_head_results(1, incl_remainder=True).sum(0), cache["resid_pre", 1])
    close(cache.get_neuron_results(1).sum(-2) + model.b_out[1], cache["mlp_out", 1])

    full, names = cache.get_full_resid_decomposition(
        return_labels=True, project_output_onto=model.W_U
    )
    neurons, labels = cache.stack_neuron_results(
        -1, neuron_slice=5, return_labels=True, project_output_onto=model.W_U
    )
    assert labels == ["L0N5", "L1N5"]
    close(neurons, full[[names.index(label) for label in labels]])
    cache.compute_head_results()
    close(cache["result", 1].sum(2), cache["attn_out", 1])


def test_logit_attrs_sum_to_a_logit_difference(model, batch, cache):
    right, wrong = batch.tokens[:, 1], batch.tokens[:, 2]
    logits = model(batch.tokens)[:, 4] - model.b_U
    units = model.suite.vocab.units
    expected = logits.gather(1, units(right)).sum(1) - logits.gather(1, units(wrong)).sum(1)
    close(
        cache.logit_attrs(cache.decompose_resid(pos_slice=4), right, wrong, pos_slice=4).sum(0),
        expected,
    )


def test_slices_keep_the_subclass(cache):
    for rows, index in [(2, 2), ((1, 3), slice(1, 3))]:
        sliced = cache.apply_slice_to_batch_dim(rows)
        close(sliced.decompose_resid(), cache.decompose_resid()[:, index])
    single = cache.apply_slice_to_batch_dim([0]).remove_batch_dim().to("cpu")
    close(single.stack_head_results(), cache.stack_head_results()[:, 0])


def test_uneven_heads_do_not_stack(model, batch):
    with pytest.raises(NotImplementedError, match="with_uniform_heads"):
        model.run_with_cache(batch)[1].stack_activation("pattern")


def test_inherited_accessors(model, batch, cache):
    close(cache.stack_activation("resid_mid"), torch.stack([cache["resid_mid", i] for i in (0, 1)]))
    assert list(cache.keys()) == model.select_hooks(None)
    seen = {}
    with model.hooks([(lambda name: True, lambda x, hook: seen.update({hook.name: x.detach()}))]):
        model(batch.tokens)
    close(dict(cache.items()), seen)
    close(list(cache.values()), [seen[name] for name in cache])
    with torch.enable_grad():
        cache.toggle_autodiff(False)
        assert not torch.is_grad_enabled()
    with pytest.raises(KeyError, match="Unknown cached hook"):
        cache["resid_post", 7]


def test_a_hook_that_was_not_cached_says_why(model, batch):
    _, cache = model.run_with_cache(batch, names_filter="hook_embed")
    for key, remedy in ((("result", 1), "set_use_attn_result"), (("z", 0), "names_filter")):
        with pytest.raises(KeyError, match=remedy):
            cache[key]


def test_a_method_that_we_have_not_checked_refuses(cache):
    checked = {
        *("keys", "values", "items", "to", "remove_batch_dim", "toggle_autodiff"),
        *("apply_slice_to_batch_dim", "accumulated_resid", "stack_activation", "logit_attrs"),
        *("decompose_resid", "decompose_resid_labels", "get_full_resid_decomposition"),
        *("compute_head_results", "stack_head_results"),
        *("get_neuron_results", "stack_neuron_results"),
    }
    methods = inspect.getmembers(transformer_lens.ActivationCache, inspect.isfunction)
    others = {name for name, _ in methods if name[0] != "_"} - checked
    assert "apply_ln_to_stack" in others
    for name in others:
        with pytest.raises(NotImplementedError, match="norm"):
            getattr(cache, name)(*[cache.decompose_resid()] * (name == "apply_ln_to_stack"))


@pytest.mark.parametrize(
    ("tokens_at", "batch_slice", "per_place"),
    [
        ((0, 1), None, lambda tokens: tokens.expand(6, 6)),
        ((slice(1), slice(1, 2)), None, lambda tokens: tokens.expand(6, 6)),
        ((..., 1), None, lambda tokens: tokens[:, None].expand(6, 6)),  # a token for each row
        ((..., slice(None)), None, lambda tokens: tokens),
        ((slice(2), 1), (0, 2), lambda tokens: tokens[:, None].expand(2, 6)),
        ((0, ...), (0, 2), lambda tokens: tokens.expand(2, 6)),  # a token for each position
        ((0, ...), 3, lambda tokens: tokens),
    ],
)
def test_logit_attrs_pair_tokens_with_rows_and_positions(model, tokens_at, batch_slice, per_place):
    square = model.suite.sample(6, 1, task="copy").tokens  # as many rows as positions
    logits, cache = model.run_with_cache(square)
    rows = batch_slice if isinstance(batch_slice, int) else slice(*batch_slice or [None])
    units = model.suite.vocab.multi_hot(per_place(square[tokens_at]))
    parts = cache.logit_attrs(cache.decompose_resid(), square[tokens_at], batch_slice=batch_slice)
    close(parts.sum(0), ((logits - model.b_U)[rows] * units).sum(-1))


def test_tokens_that_do_not_fit_the_stack_are_refused(batch, cache):
    stack = cache.decompose_resid(pos_slice=3)
    for tokens in (batch.tokens[: len(stack), :1], batch.tokens[:5, 1]):
        with pytest.raises(interp.InputError, match="do not fit"):
            cache.logit_attrs(stack, tokens)


def test_the_accumulated_stream_with_norms_is_the_model_with_nothing_more_written(
    model, batch, cache
):
    lens = cache.accumulated_resid(incl_mid=True, apply_ln=True) @ model.W_U + model.b_U
    with interp.ablate(model, ["L0MLP", "L1H0", "L1H1", "L1H2", "L1H3", "L1MLP"]):
        close(lens[1], model(batch))
    close(lens[-1], model(batch))


def test_neuron_results_take_a_layer_from_the_end_and_any_slice(model, cache):
    expected = cache["post", 1][:, 2, 5, None] * model.W_out[1, 5]
    close(cache.get_neuron_results(-1, neuron_slice=5, pos_slice=2), expected)
    close(
        cache.get_neuron_results(1, [5], [2], model.W_U[:, 0])[:, 0, 0], expected @ model.W_U[:, 0]
    )


def test_a_partial_cache_names_what_a_stack_lacks(model, batch):
    _, cache = model.run_with_cache(batch, names_filter=lambda name: name.endswith("hook_z"))
    with pytest.raises(KeyError, match="hook_scale was not cached"):
        cache.stack_head_results()


def test_gradients_and_differences_are_not_carried_through_norms(model, batch):
    _, cache = model.run_with_cache(batch, return_type="loss", incl_bwd=True)
    gradients = {name: cache[f"{name}_grad"] for name in model.select_hooks(None)}
    differences = {name: cache[name] - cache[name].flip(0) for name in gradients}
    for values in (gradients, differences):
        with pytest.raises(interp.InputError, match="gradients or differences"):
            interp.ActivationCache(values, model).stack_head_results()


def test_one_row_needs_no_batch_axis(model, batch):
    _, cache = model.run_with_cache(batch.tokens[0], remove_batch_dim=True)
    close(cache["pattern", 1], model.run_with_cache(batch)[1]["pattern", 1][0])


def test_what_an_edit_adds_to_the_stream_has_a_row_of_its_own(model, batch, cache):
    vector = torch.linspace(-1, 1, 24)
    with interp.edit(model, "blocks.1.hook_resid_post", lambda x: x + vector, role="output"):
        edited = model.run_with_cache(batch)[1]
    for method in ("decompose_resid", "get_full_resid_decomposition"):
        stack, labels = getattr(edited, method)(return_labels=True)
        assert labels[-1] == edited.decompose_resid_labels()[-1] == "edits"
        close(stack[-1], batch.mask("output")[..., None] * vector)
        close(stack[:-1], getattr(cache, method)())


def test_a_cache_outlives_a_change_of_the_weights(model, cache):
    def results():
        stack = cache.apply_slice_to_batch_dim((0, 2)).get_full_resid_decomposition()
        return stack, cache.logit_attrs(stack, "<eos>"), cache.accumulated_resid(apply_ln=True)

    before = results()
    for weight in (*model.parameters(), *model.buffers()):
        weight.data.mul_(1.5)
    close(results(), before)
