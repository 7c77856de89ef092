"""The table is made from the members. Here it is checked on the finished model, on other lists."""

from functools import cache

import numpy as np
import pytest
import torch

import interp
from interp.testbed import cases

pytestmark = pytest.mark.slow

USED, SPARED = 0.1, 0.02


@pytest.fixture(scope="module", params=cases.NAMES)
def case(request):
    return cases.make_case(request.param, seed=1)


def pairs_of(case, task, lists=16):
    samples = (case.model.suite.sample(lists, cases.LENGTH, task=task, seed=s) for s in (77, 78))
    return interp.Pairs(*samples, "list")


@torch.no_grad()
def right_steps(model, batch):
    vocab, is_item = model.suite.vocab, batch.mask("output")[:, 1:]
    given = vocab.best_values(model(batch)[:, :-1][is_item])
    wanted = vocab.decode(batch.tokens[:, 1:][is_item])
    return (given == wanted)[:, :-1].all(1).float().mean().item()


def resampled(model, pairs, parts):
    """By plain hooks, so that the check shares no code with the table."""
    cache = model.run_with_cache(pairs.source)[1]

    def hook_for(part):
        name = f"blocks.{part[1]}." + ("hook_mlp_out" if "MLP" in part else "attn.hook_z")
        index = (...,) if "MLP" in part else (slice(None), slice(None), int(part[3:]))

        def hook(activation, hook):
            activation[index] = cache[name][index]

        return name, hook

    return {part: hook_for(part) for part in parts}


def test_the_model_answers_as_the_member_that_serves(case):
    for task, index in case.gate.items():
        batch = case.model.suite.sample(16, (1, 8), task=task)
        logits = case.model(batch)[batch.mask("predicting")]
        expected = cases.members_of(case.name)[index](batch)[batch.mask("predicting")]
        assert (logits - expected).norm() < 0.05 * expected.norm()
        assert right_steps(case.model, pairs_of(case, task).base) > 0.98


def test_a_search_of_every_part_and_partner_gives_the_table(case):
    model, parts = case.model, [*case.model.all_head_labels(), "L0MLP", "L1MLP", "L2MLP"]
    for task, truth in case.truth("parts").groupby("task"):
        pairs = pairs_of(case, task)
        hooks = resampled(model, pairs, parts)

        @cache
        def right(lost, pairs=pairs, hooks=hooks):
            with model.hooks([hooks[part] for part in lost]):
                return right_steps(model, pairs.base)

        intact = right(frozenset())
        alone = [frozenset([part]) for part in parts]
        partners = [frozenset(), *(part for part in alone if intact - right(part) <= SPARED)]
        for line in truth.itertuples():
            costs = (right(other) - right(other | {line.name}) for other in partners)
            if line.used:
                assert any(cost >= USED for cost in costs), line
            else:
                assert max(costs) <= SPARED, line
        assert intact - right(frozenset(truth.query("not used")["name"])) <= SPARED


def test_each_used_edge_is_needed_and_the_unused_can_go_at_once(case):
    task, truth = next(iter(case.truth("edges").groupby("task")))
    model, pairs = case.model, pairs_of(case, task)
    intact = right_steps(model, pairs.base)

    def cost(edges):
        with interp.patch_edges(model, pairs, edges):
            return intact - right_steps(model, pairs.base)

    assert cost(list(truth.query("not used")["name"])) <= SPARED
    redundant = list(truth.query("trap == 'redundancy'")["name"])
    assert all(cost([edge]) == 0 for edge in redundant)
    for edge in truth.query("used")["name"]:
        partners = redundant if edge in redundant else [edge]
        assert any(cost([edge, other]) >= USED for other in partners), edge


def test_no_unused_head_stands_in_when_others_are_silenced(case):
    """Not through the leak, and not by the loss of the gate's own head."""
    gate_head = case.shuffled["L1H4"]
    for task, truth in case.truth("parts").groupby("task"):
        last = [head for head in truth.query("used")["name"] if head.startswith("L2")]
        for silenced in (gate_head, last, "L2MLP"):
            with interp.ablate(case.model, silenced):
                assert right_steps(case.model, pairs_of(case, task).base) < 0.5


def test_every_feature_is_in_the_keys_and_one_is_used(case):
    model, vocab = case.model, case.model.suite.vocab
    for task, truth in case.truth("features").groupby("task"):
        batch, site = pairs_of(case, task).base, case.site(task)
        acts = interp.collect(model, model.suite.sample(60, 6, task=task), site, "input")
        for field, line in enumerate(truth.itertuples()):
            assert interp.probe(acts, line.name, baselines=[])["accuracy"].item() == 1
            values = vocab.decode(batch.tokens)
            values[..., field] = values[..., field].roll(1, dims=0)
            keys = model.run_with_cache(vocab.encode(values))[1]["k", 0][:, :, int(site[3])]

            def scramble(k, hook, keys=keys, head=int(site[3])):
                k[:, :, head] = keys

            with model.hooks([("blocks.0.attn.hook_k", scramble)]):
                cost = 1 - right_steps(model, batch)
            assert cost >= USED if line.used else cost <= SPARED, line


def test_only_the_gate_tells_used_from_unused():
    """A head that every task needs is used as often as not, and the traps move with the seed."""
    lines, places = [], set()
    for seed in range(6):
        case = cases.make_case("written", seed)
        truth, before = case.truth("parts"), {new: old for old, new in case.shuffled.items()}
        lines += [(before[line.name], line.used) for line in truth.itertuples()]
        places.add((*truth.query("trap == 'saturation'")["name"], *case.couriers))
    for head in [*(f"L0H{head}" for head in range(8)), "L2H1", "L2H5"]:
        assert np.mean([used for name, used in lines if name == head]) == 0.5
    assert len(places) == 6
