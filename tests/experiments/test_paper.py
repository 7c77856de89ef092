"""The driver over seeds and recipes, the tables, and what the claims measure in a model."""

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from experiments.paper import accuracy_tables, architectures, encodings, six_task, variance
from experiments.paper.claims import gather, judge
from experiments.paper.sections import claim_numbers, write_section
from experiments.paper.study import Study, studies
from experiments.presenting import over_seeds
from tests.experiments.planted import line, planted_runs


def verdict_on(claim, runs):
    return judge(claim, {study.title: gather(claim, study) for study in studies(runs)})


def encoding_runs(recipe, learned_by_seed):
    return [
        line(name, score, recipe=recipe, seed=seed)
        for seed, learned in enumerate(learned_by_seed)
        for name, score in {"sort": 0.99, "sort-sinusoidal": 0.5, "sort-learnable": learned}.items()
    ]


def test_our_own_recipe_is_shown_and_decides_nothing():
    metrics = encoding_runs("fast", [0.99] * 4) + encoding_runs("paper", [0.7, 0.74])
    result = verdict_on(encodings.labels_generalise, planted_runs(metrics))
    assert (result.verdict, result.basis) == ("replicated", "paper: replicated, 2 of 2 seeds")
    assert result.others["fast"].verdict == "partly replicated"
    assert result.comparison.iloc[2, 1:].tolist() == ["73.15%", "72.00%", "99.00%"]
    assert result.comparison.iloc[-1, 1:3].tolist() == ["26.5 points", "27.0 points (± 4.0 points)"]

    alone = verdict_on(encodings.labels_generalise, planted_runs(encoding_runs("fast", [0.7])))
    assert alone.verdict == "too few runs"


def test_the_papers_two_recipes_are_given_apart_where_they_disagree():
    metrics = encoding_runs("paper", [0.99]) + encoding_runs("authors", [0.7])
    result = verdict_on(encodings.labels_generalise, planted_runs(metrics))
    assert result.verdict == "depends on the recipe"
    assert result.basis == (
        "paper: partly replicated, 0 of 1 seed; authors: replicated, 1 of 1 seed"
    )


def page_on(claim, runs, folder):
    @interp.experiment
    def planted():
        """Planted"""
        return write_section([claim], lambda _: iter(()), studies(runs), "")

    return " ".join(interp.write_report(planted, None, folder).read_text().split())


def test_the_page_gives_both_recipes_findings_and_the_test_that_fails(tmp_path):
    runs = planted_runs(encoding_runs("paper", [0.99]) + encoding_runs("authors", [0.7]))
    page = page_on(encodings.labels_generalise, runs, tmp_path)
    assert "Under the paper recipe, on sequences longer" in page
    assert "99.00% with learned ones" in page and "70.00%" in page
    assert "paper recipe, the mean fails the tests <code>labels_item - learnable_item" in page
    assert "authors recipe, the mean fails" not in page


def test_an_altered_recipe_is_shown_as_such_and_decides_nothing(tmp_path):
    runs = planted_runs(encoding_runs("paper", [0.7]))
    runs.records["sort", "paper", 0]["training"]["recipe"]["precision"] = "float32"
    assert verdict_on(encodings.labels_generalise, runs).verdict == "replicated"

    runs.records["sort-learnable", "paper", 0]["training"]["recipe"]["steps"] = 5
    page = page_on(encodings.labels_generalise, runs, tmp_path)
    assert pd.read_csv(tmp_path / "verdicts/all.csv")["verdict"].tolist() == ["too few runs"]
    assert "The paper recipe was altered: steps = 5 in sort-learnable." in page
    assert "altered paper recipe: replicated, 1 of 1 seed" in page
    assert "steps = 5" in accuracy_tables.tables(runs)["altered paper"]


def test_a_small_effect_is_only_partly_replicated(tmp_path):
    scores = [
        line("six-task", score, mode=mode, by="length", at=50)
        for mode, score in {"teacher": 1.0, "rollout": 0.99}.items()
    ]
    page = page_on(architectures.eos_is_predicted, planted_runs(scores=scores), tmp_path)
    assert pd.read_csv(tmp_path / "verdicts/all.csv")["verdict"].tolist() == ["partly replicated"]
    assert 'at the longest lengths" is under half of the paper' in page


def test_one_seed_borrows_the_spread_of_the_recipe_with_the_most():
    metrics = encoding_runs("paper", [0.7]) + encoding_runs("fast", [0.5, 0.7, 0.9])
    result = verdict_on(encodings.labels_generalise, planted_runs(metrics))
    (weak,) = result.deciding["paper"].weak
    assert (weak.ours, weak.uncertainty) == pytest.approx((0.29, 0.4))
    assert weak.weakness == "within an uncertainty borrowed from the fast recipe"
    paper, fast = result.comparison.iloc[-1, 2:]
    assert paper == "29.0 points (± 40.0 points, borrowed from fast)" and "borrowed" not in fast
    assert result.verdict == "partly replicated"


def test_the_figure_of_heads_has_the_runs_that_the_finding_compares():
    scores = {"six-task-1-1": [0.6], "six-task-4-1": [0.7], "six-task": [0.9, 0.5, 0.4]}
    metrics = [
        line(name, score, seed=seed, mode="rollout")
        for name, by_seed in scores.items()
        for seed, score in enumerate(by_seed)
    ]
    results = architectures.head_placement(planted_runs(metrics), 0, False)
    (_, numbers), (_, drawn) = (x for x in results.values() if isinstance(x, tuple))
    assert "gain 20.0 points more" in results["finding"]
    assert numbers["text"].tolist() == ["60%", "20.0 points"]
    assert drawn.set_index("heads")["mean"].to_dict() == {"[1,1]": 0.6, "[4,1]": 0.7, "[1,4]": 0.9}


def test_the_best_model_is_picked_on_validation_and_for_each_name():
    validation = {"sort": [0.9, 0.8], "six-task": [0.5, 0.7]}
    curves = [
        line(name, 0.0, label_accuracy=score if step == 0 else 1 - score, seed=seed, step=step)
        for name, scores in validation.items()
        for seed, score in enumerate(scores)
        for step in (0, 100)  # the weights are those of step 0
    ]
    metrics = [line("sort", 1.0, seed=1), line("six-task", 1.0, seed=0)]
    study = Study(planted_runs(metrics, curves=curves), "paper")
    assert study.best.seeds == {"sort": 0, "six-task": 1}


def test_item_accuracy_settles_a_tie_for_the_best_model():
    curves = [
        line("copy", items, label_accuracy=1.0, seed=seed, step=0)
        for seed, items in enumerate([0.9, 0.99, 0.95])
    ]
    assert Study(planted_runs(curves=curves), "paper").best.seeds == {"copy": 1}


def test_a_recipe_that_changes_the_model_is_left_out():
    runs = interp.Runs()
    recipes = [study.recipe for study in studies(runs)]
    assert recipes[0] == "paper"
    assert [study.title for study in studies(runs)] == recipes  # none is altered
    assert set(runs.table["recipe"]) - set(recipes) >= {"quick", "exact"}


def test_a_section_says_that_its_runs_are_missing():
    results = six_task.head_ablation(planted_runs([line("copy", 1.0)]), 0, False)
    assert results["finding"] == "The runs that this section needs are missing."
    assert results["claim 9"].verdict == "too few runs"


def test_the_tables_put_our_mean_beside_the_papers():
    metrics = [line("six-task", item, seed=seed) for seed, item in enumerate([0.9, 0.92, 0.94])]
    results = accuracy_tables.tables(planted_runs(metrics))
    (table,) = [value for name, value in results.items() if name.startswith("Table S3\n")]
    assert table.set_index(["Model", "Score"]).loc["[1,4]", "item"].tolist() == [
        "99.40 ± 0.29",
        "92.00 ± 2.00 (3)",
    ]
    assert "92.00 ± 2.00" in results["finding"]


def test_the_error_is_over_seeds():
    table = pd.DataFrame({"seed": [0, 0, 0, 1], "score": [1.0, 2.0, 3.0, 4.0]})
    summary = over_seeds(table, [], ["score"])
    assert summary.loc[0, ["mean", "low", "high", "seeds"]].tolist() == [3, 2, 4, 2]


@torch.no_grad()
def test_embedding_shares_are_those_that_were_planted():
    model = interp.Transformer(architecture=interp.Architecture(heads=(1,), d_model=80))
    sizes = torch.tensor([3.0] * 5 + [2.0] * 5 + [1.0] * 5)
    model.embed.W_item.copy_(torch.eye(80)[:15] * sizes[:, None])
    model.pos_embed.W_pos.copy_(torch.eye(80)[15:65])
    # A one-hot vector over n values has a variance of 1 - 1/n.
    variances = np.array([9 * 0.8, 4 * 0.8, 0.8, 0.98])
    shares = variance.embedding_shares(model, 0)
    measured = [shares[name] for name in ("shape", "color", "texture", "label")]
    assert measured == pytest.approx(variances / variances.sum(), abs=1e-4)
    assert shares["top_features"] == pytest.approx(1, abs=1e-4)


def test_stored_claims_are_only_for_the_weights_and_samples_that_they_came_from():
    runs = interp.Runs()
    assert claim_numbers.read(Study(runs, "fast").seeds[2]) is not None
    assert claim_numbers.read(Study(runs, "fast", seed=1).seeds[2]) is None
    runs.records["sort", "fast", 2]["weights_sha256"] = "retrained"
    assert claim_numbers.read(Study(runs, "fast").seeds[2]) is None
    assert claim_numbers.read(Study(runs, "fast").seeds[1]) is not None
