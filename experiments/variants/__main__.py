"""Train what a record in artifacts/measurements rests on, and write that record:

python -m experiments.variants rates runs/rates    # each variant's learning rate, in 40 minutes
python -m experiments.variants carry runs/carry    # the carry in three architectures, in 20

Those times are for one core. Finished runs in the folder are not trained again.
"""

import sys
from pathlib import Path

from experiments.variants import carry, tuning

WRITERS = {"rates": tuning.write_record, "carry": carry.write_record}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in WRITERS:
        sys.exit(__doc__)
    WRITERS[sys.argv[1]](Path(sys.argv[2]))
