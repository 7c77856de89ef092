"""Activations as data: collecting, selecting, splitting and saving them."""
