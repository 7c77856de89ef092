"""The items and tasks of Li & McClelland (2023)."""

from interp.tasks.rules import Feature, Task

FEATURES = (
    Feature(name="shape", values=("circle", "square", "pentagon", "star", "cross")),
    Feature(name="color", values=("orange", "red", "purple", "green", "blue")),
    Feature(name="texture", values=("empty", "solid", "dotted", "dashed", "striped")),
)

TASKS = (
    Task(name="copy", keys=("position",)),
    Task(name="reverse", keys=("-position",)),
    Task(name="group_shape", keys=("shape",)),
    Task(name="group_color", keys=("color",)),
    Task(name="sort_shape", keys=("shape", "color", "texture")),
    Task(name="sort_color", keys=("color", "shape", "texture")),
)

# How to draw a value that names its own look. The inks are Okabe and Ito's, which readers with
# a colour-vision deficiency can tell apart.
MARKERS = {"circle": "o", "square": "s", "pentagon": "p", "star": "*", "cross": "P"}
INKS = {
    "orange": "#E69F00",
    "red": "#D55E00",
    "purple": "#CC79A7",
    "green": "#009E73",
    "blue": "#0072B2",
}
