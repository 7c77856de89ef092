"""HookedTransformer's other methods, as mixins of `Transformer`, and its ActivationCache."""
