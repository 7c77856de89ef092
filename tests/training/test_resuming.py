import json
import shutil
from pathlib import Path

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
