"""What the paper did not do: explanations that are tested, and exact and longer answers."""

from experiments.beyond import erasure, explanations, lengths, steering, ten_times

EXPERIMENTS = (
    explanations.circuits,
    explanations.attention_weights,
    steering.steering,
    erasure.readable_and_used,
    lengths.exact_answers,
    lengths.long_sequences,
    ten_times.ten_times,
)
