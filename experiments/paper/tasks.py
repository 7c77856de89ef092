"""What the tasks are, for a reader who has not seen the paper."""

import interp
from interp.views.pages.lists import Line, ListsView

_RULES = {
    "copy": "as they came",
    "reverse": "last to first",
    "group_shape": "by shape, then as they came",
    "group_color": "by color, then as they came",
    "sort_shape": "by shape, color, texture",
    "sort_color": "by color, shape, texture",
}


@interp.experiment
def the_tasks(seed: int) -> dict:
    """The tasks, and the words that we use

    An item has a shape, a color and a texture, each with five values. A model reads the name of a
    task, a list of items and an end token (EOS), and must write the items out in the task's order.
    It is not told their positions. Each item carries a label instead: a random number below 50,
    which rises along the list. Models train on lists of 5 to 25 items, and are tested on up to 50.
    """
    suite = interp.Suite()
    batch = suite.sample(1, 9, seed=seed)
    inputs, answers = (batch.tokens[batch.mask(role)].view(6, -1) for role in ("input", "output"))
    lines = [Line("input", inputs[0].tolist())]
    for task, answer in zip(suite.task_names, answers, strict=True):
        lines.append(Line(task, answer.tolist(), _RULES[task]))
    figure = ListsView(suite, [("One list, and the answer that each task wants", lines)])
    return {
        "The six tasks": figure,
        "scores": "Item accuracy is the share of an answer's shapes, colors and textures that are "
        "right, and label accuracy the share of its labels. Under teacher forcing, the model is "
        "shown the true answer so far at each step. Under rollout it is shown its own, so one slip "
        "can spoil the rest. Layers and heads are counted from 0, so the first layer is layer 0.",
        "recipes": 'A recipe is a way to train. "paper" follows the paper\'s text, and "authors" '
        'follows the code that its authors released, whose loss differs. "fast" is our own, with a '
        "better optimizer. Each seed is another random start. Our best model is the seed with the "
        "highest label accuracy on a validation sample of longer lists. Our figures and tables "
        "carry the numbers of their counterparts in the paper.",
        "hindsight": "We had seen results when we wrote the tests of claims 1, 3, 5 and 15 to 20, "
        "and when we chose the effects and the one rule that judges them all.",
    }
