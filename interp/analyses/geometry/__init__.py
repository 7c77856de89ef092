"""The geometry of embeddings and activations."""
