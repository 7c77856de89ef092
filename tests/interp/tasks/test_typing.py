"""Lists as people type and paste them, and items as people see them."""

import itertools

import numpy as np
import pytest
from matplotlib.colors import rgb_to_hsv, to_rgb

from interp import InputError, Suite
from interp.tasks.paper import FEATURES, INKS

ITEMS = ["star red solid", "circle blue empty", "cross green dotted", "square red solid"]


def labels(text, **suite):
    return Suite(**suite).parse(text, task="sort_shape").sequences.labels[0].tolist()


@pytest.mark.parametrize("labelled", [ITEMS, [f"{item} {n}" for n, item in enumerate(ITEMS)]])
def test_whole_items_need_no_commas(labelled):
    assert Suite().parse(" ".join(labelled)).texts == Suite().parse(", ".join(labelled)).texts


@pytest.mark.parametrize("text", ["star red solid 7 circle blue empty", "star red blue solid"])
def test_a_word_that_could_belong_to_either_item_is_refused(text):
    with pytest.raises(InputError, match="Put a comma"):
        Suite().parse(text)


def test_missing_labels_are_spread_between_the_given_ones():
    assert labels("{}, {} 10, {}, {} 12".format(*ITEMS)) == [5, 10, 11, 12]
    assert labels("{} 9, {}, {}, {}".format(*ITEMS)) == [9, 16, 30, 43]
    shuffled = labels("{}, {} 25, {} 3, {}".format(*ITEMS), labels="shuffled", tasks=["sort_shape"])
    assert shuffled[1:3] == [25, 3] and len(set(shuffled)) == 4
    with pytest.raises(InputError, match="leave no room"):
        labels("{}, {} 10, {}, {} 11".format(*ITEMS))
    with pytest.raises(InputError, match="by position"):
        labels("{}, {} 2, {}, {}".format(*ITEMS), labels="index")


def test_a_typo_gets_every_word():
    with pytest.raises(InputError, match="Did you mean 'solid'") as error:
        Suite().parse("star red sollid")
    assert all(value in str(error.value) for feature in FEATURES for value in feature.values)


def test_inks_look_like_their_names():
    hues = {"red": 0, "orange": 33, "green": 140, "blue": 220, "purple": 275}
    for name, ink in INKS.items():
        off_by = (360 * rgb_to_hsv(to_rgb(ink))[0] - hues[name] + 180) % 360 - 180
        assert abs(off_by) < 18, name


# Viénot, Brettel and Mollon (1999): what is left of linear RGB without red, or green, cones.
@pytest.mark.parametrize(
    "seen",
    [
        [[0.11238, 0.88762, 0], [0.11238, 0.88762, 0], [0.00401, -0.00401, 1]],
        [[0.29275, 0.70725, 0], [0.29275, 0.70725, 0], [-0.02234, 0.02234, 1]],
    ],
)
def test_inks_differ_for_the_color_blind(seen):
    colors = [(seen @ np.array(to_rgb(ink)) ** 2.2).clip(0) ** (1 / 2.2) for ink in INKS.values()]
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colors, 2)) > 0.25
