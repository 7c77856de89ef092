"""Running a model on a batch: by which route, in which chunks, and a token at a time."""
