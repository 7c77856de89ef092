"""Train two seeds of six-task-250, and record their scores by length:

python -m experiments.beyond runs/ten-times

It takes about 3.5 hours on one core. Finished runs in that folder are not trained again.
"""

import sys
from pathlib import Path

from experiments.beyond.ten_times import write_record

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_record(Path(sys.argv[1]))
