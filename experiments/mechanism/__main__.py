"""Train three models with snapshots, and record when each part of the carry forms:

python -m experiments.mechanism runs/forming

It takes about 25 minutes on one core. Finished runs in that folder are not trained again.
"""

import sys
from pathlib import Path

from experiments.mechanism.forming import write_record

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_record(Path(sys.argv[1]))
