"""What the paper did not do: explanations that are tested, and exact and longer answers."""

from experiments.beyond import explanations, lengths, steering

EXPERIMENTS = (
    explanations.circuits,  # much the slowest, so the others fill in beside it
    explanations.attention_weights,
    steering.steering,
    lengths.exact_answers,
    lengths.long_sequences,
)
