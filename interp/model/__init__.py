"""The model, its hooks and its file format."""

from interp.model.architecture import Architecture
from interp.model.cache import ActivationCache
from interp.model.transformer import Transformer

__all__ = ["ActivationCache", "Architecture", "Transformer"]
