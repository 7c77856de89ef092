"""Decoding in the three modes, scores, and their means with intervals."""
