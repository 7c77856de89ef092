"""Plots, in matplotlib."""
