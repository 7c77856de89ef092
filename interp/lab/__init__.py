"""Experiments, and the reports that they write."""

from interp.lab.claims import Claim, Verdict
from interp.lab.experiment import Experiment, experiment, find_experiments
from interp.lab.report import write_report
from interp.lab.runs import Runs
from interp.lab.snapshots import over_training

__all__ = [
    "Claim",
    "Experiment",
    "Runs",
    "Verdict",
    "experiment",
    "find_experiments",
    "over_training",
    "write_report",
]
