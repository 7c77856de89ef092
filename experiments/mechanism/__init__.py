"""How the six-task model sorts: an account that reads no answer, and its tests."""

from experiments.mechanism import sections
from experiments.mechanism.division import division_of_labor, verdicts

EXPERIMENTS = (
    sections.carry,
    sections.loudest_head,
    sections.predicting_mistakes,
    sections.carry_forming,
)

__all__ = ["EXPERIMENTS", "division_of_labor", "verdicts"]
