"""sortlens's library: tasks, models, interventions, analyses and views.

>>> import interp
>>> model = interp.load("six-task")
>>> batch = model.suite.sample(20, length=30, seed=0)
>>> with interp.ablate(model, "L0H0"):
...     scores = interp.evaluate(model, batch, mode="rollout")
>>> len(scores)
120
"""

import random
from typing import Any

import lazy_loader

# The public names are listed once, in __init__.pyi.
_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    state = random.getstate()  # importing scikit-learn draws from the global generator
    try:
        return globals().setdefault(name, _import_name(name))
    finally:
        random.setstate(state)
