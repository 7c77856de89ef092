"""Which of a sweep's models a section looks at."""

import interp
from experiments.paper.study import studies
from experiments.presenting import pick


def first_seeds(runs: interp.Runs, name: str) -> dict[str, interp.Transformer]:
    """By recipe, the lowest seed of this name whose weights were kept. It is never the best."""
    kept = pick(runs.table, name=name, has_weights=True)
    return {
        recipe: interp.load(runs.folders[name, recipe, seed])
        for recipe, seed in kept.groupby("recipe")["seed"].min().items()
    }


def leading_model(runs: interp.Runs) -> tuple[str, interp.Transformer] | None:
    """The six-task model on which the carry is shown, and its recipe."""
    models = first_seeds(runs, "six-task")
    return min(models.items(), key=lambda item: item[0] != "fast", default=None)


def first_seeds_of_the_papers_model(runs: interp.Runs) -> dict[str, interp.Transformer]:
    """The same for "six-task", without length scaling, and with the paper's recipes first."""
    models = first_seeds(runs, "six-task")
    return {study.title: models[study.recipe] for study in studies(runs) if study.recipe in models}
