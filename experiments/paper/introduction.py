"""What the tasks are, for a reader who has not seen the paper."""

import interp
from experiments.drawing import draw_tasks


@interp.experiment
def introduction(seed: int) -> dict:
    """How small transformers copy, group and sort

    Li and McClelland (2023) trained two-layer transformers to rearrange short lists, and took them
    apart to see how they do it. We trained such models again from the paper's description. This
    report tests the paper's claims on them, and then goes further. Our figures and tables carry the
    numbers of their counterparts in the paper.

    An item has a shape, a color and a texture, each with five values. A model reads the name of a
    task, a list of items and an end token (EOS), and must write the items out in the task's order.
    It is not told their positions. Each item carries a label instead: a random number below 50,
    which rises along the list. Models train on lists of 5 to 25 items, and are tested on up to 50.
    """
    figure = draw_tasks(interp.Suite().sample(1, 9, seed=seed))
    return {
        "The six tasks\nOne list, with its labels, and the answer that each task wants.": figure,
        "scores": "Item accuracy is the share of an answer's shapes, colors and textures that are "
        "right, and label accuracy the share of its labels. Under teacher forcing, the model is "
        "shown the true answer so far at each step. Under rollout it is shown its own, so one slip "
        "can spoil the rest. Layers and heads are counted from 0, so the first layer is layer 0.",
        "recipes": 'A recipe is a way to train. "paper" follows the paper\'s text, and "authors" '
        'follows the code that its authors released, whose loss differs. "fast" is our own, with a '
        "better optimizer. Each seed is another random start. Our best model is the seed with the "
        "highest label accuracy on a validation sample of longer lists.",
    }
