"""What the paper did not do: explanations that are tested, failures, and longer answers."""

from experiments.beyond import (
    erasure,
    explanations,
    failures,
    lengths,
    selecting,
    steering,
    ten_times,
)

EXPLANATIONS = (
    explanations.circuits,
    explanations.attention_weights,
    steering.steering,
    erasure.readable_and_used,
)
SELECTING = (selecting.selecting,)
LENGTHS = (
    failures.smallest_failures,
    lengths.exact_answers,
    lengths.long_sequences,
    ten_times.ten_times,
)
