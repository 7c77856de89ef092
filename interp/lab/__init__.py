"""Experiments, and the reports that they write."""

from interp.lab.experiment import Experiment, experiment, find_experiments
from interp.lab.report import write_report

__all__ = ["Experiment", "experiment", "find_experiments", "write_report"]
