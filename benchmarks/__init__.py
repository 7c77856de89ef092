"""Timings against a stock TransformerLens model. Run `python -m benchmarks` on an idle machine."""
