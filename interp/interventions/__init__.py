"""Context managers that edit a model's activations. They nest, and they hold during decoding."""

from interp.interventions.ablation import ablate
from interp.interventions.attention import keep_only, knock_out
from interp.interventions.editing import edit
from interp.interventions.patching import patch, patch_path
from interp.interventions.subspaces import project_out

__all__ = ["ablate", "edit", "keep_only", "knock_out", "patch", "patch_path", "project_out"]
