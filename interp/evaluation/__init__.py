"""Decoding in the three modes, scores, and their means with intervals."""

from interp.evaluation.scores import evaluate, evaluate_tokens
from interp.evaluation.summary import summarize

__all__ = ["evaluate", "evaluate_tokens", "summarize"]
