"""Fine-tuning, and keeping such runs apart from others."""

import json
import shutil

import pytest
import torch
from small_runs import stored, tiny, train

import interp
import training
from interp import InputError, Task
from interp.runs.records import read_record

NEW = Task(name="by_texture", keys=["texture"])


@pytest.fixture
def start(make_model):
    return make_model(tiny().suite, seed=7, **dict(tiny().architecture))


def with_tasks(*tasks, **recipe):
    config = tiny(**recipe)
    return config.replace(suite=config.suite.replace(tasks=tasks))


def first_model(config, start, folder, **options):
    train(config, start_from=start, steps=1, out=folder, snapshot_every=1, **options)
    return interp.load(folder / "snapshots/step-000000")


@pytest.mark.parametrize("variant", [{}, {"label_basis": "fourier", "norm": "pre", "d_mlp": 0}])
def test_old_tasks_keep_their_logits_and_new_ones_come_from_the_seed(make_model, tmp_path, variant):
    config = with_tasks(NEW, "group_shape", "copy")
    config = config.replace(architecture=config.architecture.replace(**variant))
    start = make_model(tiny().suite, seed=7, **dict(config.architecture))
    before = start.W_U.clone()
    first = first_model(config, start, tmp_path, seed=3)

    def by_unit(model):
        logits = model(model.suite.batch([5, 99, 17], task="copy"))[0].T
        return dict(zip(model.suite.vocab.unit_names, logits, strict=True))

    old, new = by_unit(start), by_unit(first)
    assert old.keys() - new.keys() == {("kind", "reverse")}
    for unit in old.keys() & new.keys():
        torch.testing.assert_close(new[unit], old[unit], atol=1e-5, rtol=1e-4)
    seeded = interp.Transformer(*config.built, 3)
    assert torch.equal(first.embed.W_task[:2], seeded.embed.W_task[:2])
    likeliest_old_kind = torch.stack([old[unit] for unit in old if unit[0] == "kind"]).amax(0)
    assert (new["kind", NEW.name] < likeliest_old_kind).all()
    assert torch.equal(start.W_U, before)


def test_a_file_takes_what_it_leaves_out_from_the_start(make_model, other_suite, tmp_path):
    suite = other_suite.replace(tasks=other_suite.tasks[:1], task_tokens=False)
    start = make_model(suite, encoding="sinusoidal", length_scaling=True)
    folder, file = interp.save(start, tmp_path / "start"), tmp_path / "more.toml"
    file.write_text(
        f"start_from = '{folder}'\ntest_rows = 4\ndecoded_rows = 4\n"
        "suite.tasks = ['copy', '=big <i>first']\nrecipe = { lengths = [2, 3], batch_size = 4 }"
    )
    first = first_model(file, None, tmp_path / "run")
    assert (first.architecture, first.suite.tasks[1]) == (start.architecture, suite.tasks[0])
    assert torch.equal(first.embed.W_task[-1], start.embed.W_task[-1])
    assert read_record(tmp_path / "run")["training"]["start_from"] == {
        "source": str(folder),
        "weights_sha256": read_record(folder)["weights_sha256"],
    }


def test_it_resumes_without_its_start_and_refuses_another(start, make_model, tmp_path):
    config, paused = with_tasks("copy", NEW), tmp_path / "paused"
    folder = interp.save(start, tmp_path / "start")
    train(config, start_from=start, out=tmp_path / "whole")
    with pytest.raises(training.Paused):
        train(config, start_from=folder, out=paused, pause_after=0)
    with pytest.raises(training.Paused):
        train(config, start_from=start, out=paused, resume=True, pause_after=0)
    for other in (None, make_model(start.suite, **dict(start.architecture))):
        with pytest.raises(InputError, match="its start_from is 'the weights"):
            train(config, start_from=other, out=paused, resume=True)

    lost = shutil.copytree(paused, tmp_path / "lost")
    (lost / "checkpoint.safetensors").unlink()
    train(out=shutil.copytree(lost, tmp_path / "again"), resume=True)
    shutil.rmtree(folder)
    with pytest.raises(InputError, match="cannot be loaded"):
        train(out=lost, resume=True)
    train(out=paused, resume=True)
    assert stored(paused) == stored(tmp_path / "again") == stored(tmp_path / "whole")
    assert read_record(paused)["training"]["start_from"]["source"] == str(folder)


def test_frozen_weights_stay_frozen(start):
    start.blocks.requires_grad_(False)
    tuned = train(tiny(steps=2), start_from=start)
    assert torch.equal(tuned.blocks[0].attn.W_Q, start.blocks[0].attn.W_Q)
    assert not torch.equal(tuned.W_U, start.W_U)


def test_a_preset_is_renamed_and_fills_in_nothing():
    config = training.api.resolve_config("group", start_from="sort")
    assert (config.name, config.suite.task_names) == ("group-from-sort", ["group_shape"])
    assert training.api.resolve_config(None, start_from="sort").suite.task_names == ["sort_shape"]
    with pytest.raises(InputError, match=r"start_from has heads = \(1, 1\)"):
        train("six-task", start_from="sort")


def test_fine_tuning_begins_from_the_starts_own_function():
    for name, scaling in [("six-task", False), ("six-task-exact", True)]:
        for recipe in ("tune", "fast", "quick"):
            config = training.Config(start_from=name, recipe=recipe)
            assert config.built[1].length_scaling == scaling
        with pytest.raises(InputError, match="start_from has length_scaling"):
            training.Config(start_from=name, architecture={"length_scaling": not scaling})


@pytest.mark.slow
def test_fine_tuning_keeps_what_the_start_knew():
    config = training.Config(start_from="six-task-exact", test_rows=6, decoded_rows=6)
    tuned = train(config.replace(recipe={"steps": 40, "evaluations": 1, "validation_rows": 6}))
    assert interp.evaluate(tuned, tuned.suite.sample(50, (5, 25)))["exact"].mean() > 0.99


def test_what_any_ancestor_has_seen_is_neither_held_out_nor_longer(tmp_path):
    train(tiny(steps=1, lengths=(2, 5)), out=tmp_path / "grandparent")
    train(with_tasks("reverse", steps=1), start_from=tmp_path / "grandparent", out=tmp_path / "one")
    shutil.rmtree(tmp_path / "grandparent")
    config, parent = with_tasks("copy", NEW, steps=1), tmp_path / "one"
    train(config, start_from=parent, out=tmp_path / "two")
    assert read_record(tmp_path / "two")["metrics"]["longer"]["lengths"][0] == 6

    for given in ({"start_from": parent}, {"model": interp.load(parent).copy()}):
        with pytest.raises(InputError, match="reach 5"):
            train(with_tasks("reverse", steps=1).replace(longer_lengths=(5, 6)), **given)
    for held_out in ("red", "copy: red"):
        with pytest.raises(InputError, match="not held out"):
            train(config.replace(suite={"held_out": held_out}), start_from=parent)
    train(config.replace(suite={"held_out": f"{NEW.name}: red"}), start_from=parent)


@pytest.mark.filterwarnings("error")
def test_a_new_task_may_hold_out_what_old_ones_saw(start):
    config = with_tasks("copy", NEW, steps=1)
    train(config.replace(suite=config.suite.replace(held_out="by_texture: red")), start_from=start)


def test_mistakes_are_named(start):
    config = tiny()
    for message, wrong in {
        "other n_labels": config.replace(suite=config.suite.replace(n_labels=9)),
        "matched by name": with_tasks(Task(name="copy", keys=["shape"])),
        "draws its own embeddings": config.replace(
            recipe=config.recipe.replace(objective="authors", special_token_weight=1)
        ),
    }.items():
        with pytest.raises(InputError, match=message):
            train(wrong, start_from=start)
    with pytest.raises(InputError, match="not both"):
        train(config, start_from=start, model=start)
    with pytest.raises(InputError, match="Did you mean 'six-task'"):
        train(config, start_from="sixtask")
    with interp.ablate(start, "L0H0"), pytest.raises(InputError, match="has zero ablation"):
        train(config, start_from=start)


def test_runs_from_other_weights_are_never_pooled_with_seeded_ones(start, tmp_path):
    config = tiny(steps=1, name="fast")
    train(config, seed=1, out=tmp_path / "seeded", model=interp.Transformer(*config.built, 1))
    train(config, seed=2, out=tmp_path / "tuned", start_from=start)
    train(config, seed=3, out=tmp_path / "given", model=start.copy())
    train(config, seed=4, out=tmp_path / "given-too", model=interp.Transformer(*config.built, 9))
    for name in ("seeded", "given"):  # as a release that did not say where a run began
        folder = shutil.copytree(tmp_path / name, tmp_path / f"old-{name}")
        record = read_record(folder) | {"format": 1}
        del record["conditions"]["own_weights"], record["record_sha256"]
        (folder / "run.json").write_text(json.dumps(record))

    def runs(*names):
        for name in names:
            shutil.copytree(tmp_path / name, tmp_path / "+".join(names) / name)
        return interp.Runs(tmp_path / "+".join(names))

    for pair in [("seeded", "tuned"), ("seeded", "given"), ("old-seeded", "old-given")]:
        with pytest.raises(InputError, match=r"initial weights from model.*cannot be pooled"):
            runs(*pair)
    assert runs("given", "given-too").metrics["start_from"].nunique() == 2


def test_what_the_start_held_out_stays_so_unless_the_run_says_otherwise():
    config = tiny(steps=1)
    start = interp.Transformer(config.suite.replace(held_out=["red"]), config.architecture)
    for silent in (config, training.Config(recipe=config.recipe)):
        assert train(silent, start_from=start).suite.held_out == ("red",)
    assert train(config.replace(suite={"held_out": []}), start_from=start).suite.held_out == ()
