"""Running a model on a batch: routes, the packed pass, decoding, and capturing activations."""
