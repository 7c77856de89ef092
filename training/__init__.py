"""Recipes, presets and the training loop."""

from training.api import train
from training.config import Config, preset, read_config
from training.loop import DivergedError, Paused
from training.presets import PRESETS
from training.recipes import Recipe
from training.sweeps import sweep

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
