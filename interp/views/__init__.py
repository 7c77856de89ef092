"""Plots and pages. They draw what analyses return, and never compute."""
