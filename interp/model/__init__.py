"""The model, its hooks and its file format."""

from interp.model.architecture import Architecture
from interp.model.cache import ActivationCache
from interp.model.constructed import constructed_model
from interp.model.storage import list_models, load, save
from interp.model.transformer import Transformer

__all__ = [
    "ActivationCache",
    "Architecture",
    "Transformer",
    "constructed_model",
    "list_models",
    "load",
    "save",
]
