"""The model as users hold it: its hook methods, cache, generation and file format."""

from interp.model.cache import ActivationCache
from interp.model.constructed import constructed_model
from interp.model.storage import list_models, load, save
from interp.model.transformer import Transformer
from interp.network.architecture import Architecture

__all__ = [
    "ActivationCache",
    "Architecture",
    "Transformer",
    "constructed_model",
    "list_models",
    "load",
    "save",
]
