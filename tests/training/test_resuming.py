import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from small_runs import stored, tiny, train

import interp
import training
from interp import InputError
from interp.model import embedding, layers
from training import measures

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
CONFIG = tiny(precision="float32").replace(architecture={"heads": (1, 2), "d_model": 8, "d_mlp": 4})


def new_model(seed=0):
    return interp.Transformer(*CONFIG.built, seed)


def with_frozen_block():
    model = new_model()
    model.blocks[0].requires_grad_(False)
    return model


def pause(folder, model=None):
    with pytest.raises(training.Paused):
        train(CONFIG, model=model, out=folder, pause_after=0)
    return folder


def released_pause(tmp_path):
    """Release 0.1.0 paused `with_frozen_block()` after one step."""
    return shutil.copytree(FIXTURES / "format-1-paused", tmp_path / "released")


def change_processor(monkeypatch):
    """As with another of torch's kernels, seeded weights differ in their last bit."""

    def linear_init(*arguments):
        weight = embedding.linear_init(*arguments)
        return torch.nn.Parameter(weight.detach().nextafter(torch.ones(())))

    monkeypatch.setattr(layers, "linear_init", linear_init)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "OTHER")


@pytest.mark.parametrize("passes_model", [False, True])
def test_frozen_weights_stay_frozen(tmp_path, passes_model):
    folder = pause(tmp_path / "paused", with_frozen_block())
    resumed = train(out=folder, resume=True, model=new_model() if passes_model else None)
    assert torch.equal(resumed.blocks[0].attn.W_Q, new_model().blocks[0].attn.W_Q)
    train(CONFIG, model=with_frozen_block(), out=tmp_path / "whole")
    assert stored(folder) == stored(tmp_path / "whole")


@pytest.mark.parametrize("moves", [False, True])
def test_a_released_pause_resumes_with_its_frozen_weights(tmp_path, monkeypatch, moves):
    folder, whole = released_pause(tmp_path), train(CONFIG, model=with_frozen_block())
    if moves:
        change_processor(monkeypatch)
    with pytest.raises(training.Paused):
        train(out=folder, resume=True, pause_after=0)
    resumed = train(out=folder, resume=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-4, rtol=0)
    assert interp.Runs(folder).curves["step"].unique().tolist() == [0, 4, 8, 12]


def test_a_run_resumes_on_another_processor_but_not_from_other_weights(tmp_path, monkeypatch):
    folder, whole = pause(tmp_path), train(CONFIG)
    change_processor(monkeypatch)
    with pytest.raises(InputError, match="began from other weights"):
        train(out=folder, resume=True, model=new_model(seed=1))
    assert torch.equal(train(out=folder, resume=True).W_U, whole.W_U)
    (resumed_on,) = json.loads((folder / "run.json").read_text())["conditions"]["resumed_on"]
    assert resumed_on.endswith("OTHER")


def test_other_frozen_weights_or_another_type_are_refused(tmp_path):
    pause(tmp_path)
    for model, message in [
        (with_frozen_block(), "trains blocks.0.attn.W_Q, which is now frozen"),
        (new_model().double(), "float32, not torch.float64"),
        (new_model().requires_grad_(False), "nothing to train"),
    ]:
        with pytest.raises(InputError, match=message):
            train(out=tmp_path, resume=True, model=model)


def test_a_run_goes_on_only_under_its_own_intervention(tmp_path):
    def ablated(component, folder, **options):
        with interp.ablate(model := new_model(), component):
            train(CONFIG, model=model, out=tmp_path / folder, resume=True, **options)

    with pytest.raises(training.Paused):
        ablated("L0H0", "run", pause_after=0)
    with pytest.raises(InputError, match="would go on under no hooks"):
        train(out=tmp_path / "run", resume=True)
    for _ in ("paused", "finished"):
        with pytest.raises(InputError, match=r"began under zero ablation of L0H0.*L1MLP"):
            ablated("L1MLP", "run")
        if not (tmp_path / "run/scores.csv").exists():
            ablated("L0H0", "run")
    ablated("L0H0", "whole")
    assert stored(tmp_path / "run") == stored(tmp_path / "whole")


def test_a_users_hooks_are_compared_by_site_and_by_effect(tmp_path):
    def scaled(factor, site="hook_embed"):
        model = new_model()
        model.add_hook(site, lambda activation, hook: activation * factor)
        return model

    pause(tmp_path, scaled(2))
    with pytest.raises(InputError, match="your own hooks at hook_pos_embed"):
        train(out=tmp_path, resume=True, model=scaled(2, "hook_pos_embed"))
    with pytest.raises(InputError, match="give a loss of"):
        train(out=tmp_path, resume=True, model=scaled(3))
    resumed = train(out=tmp_path, resume=True, model=scaled(2))
    assert torch.equal(resumed.W_U, train(CONFIG, model=scaled(2)).W_U)


def masked(*mask):
    model = new_model()
    model.blocks[1].attn.W_Q.register_hook(
        lambda gradient: gradient * torch.tensor(mask)[:, None, None]
    )
    return model


def test_a_run_goes_on_only_under_its_own_gradient_hooks(tmp_path):
    folder = pause(tmp_path / "paused", masked(0.0, 1.0))
    with pytest.raises(InputError, match=r"began under gradient hooks on blocks\.1\.attn\.W_Q"):
        train(out=folder, resume=True)
    with pytest.raises(InputError, match="other gradients"):
        train(out=folder, resume=True, model=masked(1.0, 0.0))
    train(out=folder, resume=True, model=masked(0.0, 1.0))
    assert torch.equal(interp.load(folder).W_U, train(CONFIG, model=masked(0.0, 1.0)).W_U)

    with pytest.raises(InputError, match="began under no hooks"):
        train(out=pause(tmp_path / "plain"), resume=True, model=masked(0.0, 1.0))
    with pytest.raises(InputError, match="this one has gradient hooks"):
        train(CONFIG, start_from=masked(0.0, 1.0))
    train(CONFIG, seed=1, out=tmp_path / "another seed")
    with pytest.raises(InputError, match="cannot be pooled"):
        interp.Runs(tmp_path)


def noisy(draw, seed=0):
    """As a script begins. The hook draws in validation and in searches too."""
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)
    model = new_model()
    model.add_hook("hook_embed", lambda activation, hook: activation * draw())
    return model


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand, random.random])
@pytest.mark.usefixtures("global_draws")
def test_hooks_that_add_noise_go_on_with_the_draws_that_were_due(tmp_path, draw):
    config = CONFIG.replace(
        recipe={"steps": 6, "search_every": 3, "search_items": 8, "search_rounds": 1}
    )
    train(config, model=noisy(draw), out=tmp_path / "whole")
    for seed in range(5):  # a step each, and only the first script's seed counts
        with pytest.raises(training.Paused):
            train(config, model=noisy(draw, seed), out=tmp_path / "run", resume=True, pause_after=0)
    train(config, model=noisy(draw, 9), out=tmp_path / "run", resume=True)
    assert stored(tmp_path / "run") == stored(tmp_path / "whole")
    after_resuming = draw()
    noisy(draw, 9)
    assert after_resuming == draw()


@pytest.mark.usefixtures("global_draws")
def test_noise_whose_state_a_checkpoint_cannot_hold_is_refused(tmp_path):
    pause(tmp_path, noisy(random.Random(0).random))
    with pytest.raises(InputError, match="must draw from the global generator"):
        train(out=tmp_path, resume=True, model=noisy(random.Random(0).random))


def test_own_weights_resume_where_another_processor_rounds_them_otherwise(tmp_path, monkeypatch):
    folder, whole = pause(tmp_path, new_model(seed=5)), train(CONFIG, model=new_model(seed=5))
    with pytest.raises(InputError, match="began from other weights"):
        train(out=folder, resume=True, model=new_model(seed=6))
    change_processor(monkeypatch)
    with pytest.raises(InputError, match="began from other weights"):
        train(out=folder, resume=True)
    assert torch.equal(train(out=folder, resume=True, model=new_model(seed=5)).W_U, whole.W_U)


@pytest.mark.filterwarnings("error")
def test_hooks_that_a_record_does_not_name_stay_in_it_beside_todays(tmp_path):
    folder = released_pause(tmp_path)
    record = json.loads((folder / "run.json").read_text())
    record["conditions"]["hooked"] = True
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="would go on under no hooks"):
        train(out=folder, resume=True)
    with interp.ablate(model := new_model(), "L1H0"):
        train(out=folder, resume=True, model=model)
    with pytest.raises(InputError, match="made under your own hooks; zero ablation of L1H0"):
        interp.load(folder)


def test_a_run_whose_scoring_fails_loads_and_can_be_scored_on_fewer_rows(tmp_path, monkeypatch):
    def run_out(*_):
        raise MemoryError

    folder, whole = tmp_path / "run", train(CONFIG, out=tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(measures, "final_scores", run_out)
        with pytest.raises(MemoryError, match="The trained model is in"):
            train(CONFIG.replace(test_rows=10**6), out=folder)
    assert torch.equal(interp.load(folder).W_U, whole.W_U)
    train(CONFIG, out=folder, resume=True)
    assert interp.Runs(folder).scores.equals(interp.Runs(tmp_path / "whole").scores)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'step\\": 1', b'step\\": 5'), (b"W_U/exp_avg_sq", b"W_U/exp_avg_sr")],
)
def test_an_edited_checkpoint_is_refused(tmp_path, old, new):
    path = pause(tmp_path) / "checkpoint.safetensors"
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match="checksum differs"):
        train(out=tmp_path, resume=True)


def test_a_released_pause_resumes_under_its_circuit(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-3-circuit-paused", tmp_path / "run")
    circuit, model, other = interp.Circuit(["L0H0", "L0MLP", "L1H1"]), new_model(), new_model()
    with circuit.alone(model), circuit.alone(other):
        resumed, whole = train(out=folder, resume=True, model=model), train(CONFIG, model=other)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=1e-4, rtol=0)
