"""Recipes, presets and the training loop."""

from training.api import train
from training.config import Config, preset, read_config
from training.loop import DivergedError
from training.presets import PRESETS
from training.recipes import Recipe

__all__ = ["PRESETS", "Config", "DivergedError", "Recipe", "preset", "read_config", "train"]
