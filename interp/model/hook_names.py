"""What a hook's name says about its place in the model, and about its tensor's axes."""

from torch import Tensor

_PER_HEAD = (
    *("hook_q", "hook_k", "hook_v", "hook_z", "hook_result"),
    *("hook_rot_q", "hook_rot_k", "hook_attn_in", "_input"),
)


def layer_of(hook: str) -> int:
    """-1 outside the blocks: for the embeddings and the final norm."""
    return int(hook.split(".")[1]) if hook.startswith("blocks.") else -1


def is_attention_map(hook: str) -> bool:
    """Whether a hook is [batch, head, query, key], where all others are [batch, pos, ...]."""
    return hook.endswith(("hook_pattern", "hook_attn_scores"))


def has_head_axis(hook: str) -> bool:
    return is_attention_map(hook) or hook.endswith(_PER_HEAD)


def position_axis(hook: str) -> int:
    """Where a hook's tensor has its positions (its queries, for attention), from the end."""
    return -3 if hook.removesuffix("_grad").endswith(_PER_HEAD) else -2


def positions_first(hook: str, activation: Tensor) -> Tensor:
    """[batch, pos, ...] for any hook. It is its own inverse."""
    return activation.transpose(1, 2) if is_attention_map(hook) else activation
