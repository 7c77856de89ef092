"""Analyses return data, and never draw."""
