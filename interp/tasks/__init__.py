"""Items, tasks, tokens and batches.

Read `suite.py` first. A suite makes `Sequences` of items: drawn (`sampling.py`), typed (`text.py`)
or given as arrays (`sequences.py`). A `Batch` puts each under a task, whose rule gives the answer
(`rules.py`), and spells both in the ids of the `Vocabulary`. A `Layout` says what each token is,
and a `Relation` tests two tokens.
"""

from interp.tasks.batch import Batch
from interp.tasks.layout import Layout
from interp.tasks.pairs import Pairs
from interp.tasks.relations import Relation, register_relation
from interp.tasks.rules import Task, register_task
from interp.tasks.selection import Positions, Selection, Where
from interp.tasks.suite import Suite
from interp.tasks.vocabulary import NA, PAD, Feature, Roles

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
    "Selection",
    "Suite",
    "Task",
    "Where",
    "register_relation",
    "register_task",
]
