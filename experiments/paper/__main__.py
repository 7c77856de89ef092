"""Measure the claims that need weights under our own recipes, and record their numbers."""

import interp
from experiments.paper.recorded import write_record
from experiments.paper.sections import MEASURED_CLAIMS
from experiments.paper.study import studies

if __name__ == "__main__":
    write_record(MEASURED_CLAIMS, studies(interp.Runs()))
