"""Running a model on a batch: routes, chunks, the packed pass, decoding and recording."""
