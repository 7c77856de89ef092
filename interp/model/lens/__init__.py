"""HookedTransformer's surface, as functions that `Transformer` takes for its methods."""
