#!/usr/bin/env bash
# Trains every run that artifacts/runs lacks, and resumes any that was cut short.
set -euo pipefail
cd "$(dirname "$0")"
sweep() { sortlens sweep --out runs "$@"; }

# The runs whose weights the report loads go first, because later sweeps drop theirs.
for name in six-task sort; do
    sortlens train --preset $name --threads 1 --resume --out runs/$name-fast-0
done
sweep --preset six-task --preset sort
sweep --preset sort-1 --preset sort-2 --preset group --preset six-task-4-4 --seeds 0
sweep --preset six-task-exact --preset six-task-long --seeds 0
sweep --preset six-task-prenorm --preset six-task-prenorm-exact --preset six-task-robust --seeds 0
sweep --preset six-select --seeds 0
sweep --preset six-select-hard --seeds 0
sweep --preset six-task-250 --seeds 0-1
sweep --preset six-task-gaps --seeds 0-1
sweep --preset six-task-10x --seeds 0
# The second seed goes on from its own start, under the same name.
python -P - <<'PYTHON'
import training

config = training.preset("six-task-10x").replace(seed=1, start_from="six-task-gaps-quick-1")
training.train(config, out="runs/six-task-10x-quick-1", threads=1, resume=True)
PYTHON
sweep --preset testbed --seeds 0-3

sweep --no-weights --preset six-task-exact --preset six-task-gaps --seeds 1
sweep --no-weights --seeds 0 $(printf -- '--config %s ' configs/*.toml)
sweep --no-weights --preset table-s2 --preset table-s3
sweep --recipe quick --no-weights --preset six-task
sweep --no-weights --seeds 0-2 $(printf -- '--preset %s ' six-task-{prenorm,attention-only} \
    positions-{labels,none,rope,alibi} sorts-{ascending,shuffled})

sweep --recipe paper --preset six-task
sweep --recipe paper --preset sort --seeds 0-1
sweep --recipe paper --preset sort-1 --seeds 0
sweep --recipe paper --no-weights --preset sort-sinusoidal --preset sort-learnable --seeds 0-1
sweep --recipe paper --no-weights --preset six-task-1-1 --preset six-task-4-1 --seeds 0
sweep --recipe paper --preset sort-2 --preset group --seeds 0
sweep --recipe paper --no-weights --preset copy --preset reverse --preset six-task-4-4 --seeds 0

sweep --recipe authors --no-weights --preset sort --preset sort-learnable --seeds 0-2
sweep --recipe authors --no-weights --preset sort-sinusoidal --seeds 0
sweep --recipe authors --preset six-task --seeds 0-1
