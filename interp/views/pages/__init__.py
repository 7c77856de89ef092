"""Interactive pages, in circuitsvis."""
