"""Models whose truth is known."""
