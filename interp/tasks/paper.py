"""The items and tasks of Li & McClelland (2023)."""

from interp.tasks.rules import Task
from interp.tasks.vocabulary import Feature

FEATURES = (
    Feature(name="shape", values=("circle", "square", "pentagon", "star", "cross")),
    Feature(name="color", values=("orange", "red", "purple", "green", "blue")),
    Feature(name="texture", values=("empty", "solid", "dotted", "dashed", "striped")),
)

# Nine more textures make 350 items, for longer sequences. Groups stay the paper's five.
_TEXTURE = FEATURES[-1]
_MORE_TEXTURES = "wavy checked spotted hatched plaid marbled speckled ribbed woven"
WIDER_FEATURES = (
    *FEATURES[:-1],
    _TEXTURE.replace(values=(*_TEXTURE.values, *_MORE_TEXTURES.split())),
)
# Three values of each make 27 items, for models that are small and still right.
NARROWER_FEATURES = tuple(feature.replace(values=feature.values[:3]) for feature in FEATURES)

TASKS = (
    Task(name="copy", keys=("position",)),
    Task(name="reverse", keys=("-position",)),
    Task(name="group_shape", keys=("shape",)),
    Task(name="group_color", keys=("color",)),
    Task(name="sort_shape", keys=("shape", "color", "texture")),
    Task(name="sort_color", keys=("color", "shape", "texture")),
)

# How to draw a value that names its own look. Inks whose hues the color-blind confuse, such as
# purple and blue, differ in lightness.
MARKERS = {"circle": "o", "square": "s", "pentagon": "p", "star": "*", "cross": "P"}
INKS = {
    "orange": "#FF9A00",
    "red": "#C8101E",
    "purple": "#5E1794",
    "green": "#1BA36B",
    "blue": "#2E8BF5",
}
