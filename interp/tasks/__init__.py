"""Items, tasks, tokens and batches."""

from interp.tasks.batch import Batch
from interp.tasks.layout import Layout
from interp.tasks.pairs import Pairs
from interp.tasks.relations import Positions, Relation, register_relation
from interp.tasks.rules import Feature, Task, register_task
from interp.tasks.suite import Suite
from interp.tasks.vocabulary import NA, PAD, Roles

__all__ = [
    "NA",
    "PAD",
    "Batch",
    "Feature",
    "Layout",
    "Pairs",
    "Positions",
    "Relation",
    "Roles",
    "Suite",
    "Task",
    "register_relation",
    "register_task",
]
