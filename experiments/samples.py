"""The paper's sample sizes, cut down for a suite that has no room for them."""

import interp


def lengths_from(model: interp.Transformer, low: int, high: int) -> tuple[int, int]:
    return min(low, model.suite.max_length), min(high, model.suite.max_length)


def of_length_30(model: interp.Transformer, n: int, seed: int) -> interp.Batch:
    return model.suite.sample(n, lengths_from(model, 30, 30), seed=seed)
