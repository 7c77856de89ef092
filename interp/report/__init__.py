"""Experiments, and the reports that they write."""
