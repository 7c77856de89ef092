"""What the paper did not do: explanations that are tested, and exact and longer answers."""

from experiments.beyond import explanations, lengths, steering, ten_times

EXPERIMENTS = (
    explanations.circuits,
    explanations.attention_weights,
    steering.steering,
    lengths.exact_answers,
    lengths.long_sequences,
    ten_times.ten_times,
)
