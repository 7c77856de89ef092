"""What the paper did not do: exact and longer answers, and explanations that are tested."""

from experiments.beyond import explanations, lengths, steering

EXPERIMENTS = (
    lengths.exact_answers,
    lengths.long_sequences,
    explanations.circuits,
    explanations.attention_weights,
    steering.steering,
)
