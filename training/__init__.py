"""Recipes, presets and the training loop."""

import pkgutil

from training.api import train
from training.config import Config, preset
from training.config_file import read_config
from training.loop import DivergedError, Paused
from training.presets import PRESETS
from training.recipes import Recipe
from training.sweeps import sweep

# A user's folder of this name with no __init__.py would lose to ours, so its modules join ours.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "PRESETS",
    "Config",
    "DivergedError",
    "Paused",
    "Recipe",
    "preset",
    "read_config",
    "sweep",
    "train",
]
