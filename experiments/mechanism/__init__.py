"""How the six-task model sorts: a carry between attention heads, and tests of it."""

from experiments.mechanism import sections
from experiments.mechanism.division import division_of_labor, verdicts

EXPERIMENTS = (
    sections.carry,
    sections.loudest_head,
    sections.predicting_mistakes,
    sections.carry_forming,
)

__all__ = ["EXPERIMENTS", "division_of_labor", "verdicts"]
