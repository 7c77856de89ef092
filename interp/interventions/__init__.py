"""Context managers that edit a model's activations. They nest, and they hold during decoding."""
