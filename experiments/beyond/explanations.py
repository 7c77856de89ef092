import pandas as pd

import interp
from experiments.paper.seeds import first_seeds, not_run, on_the_papers_model


@interp.experiment
def circuits(runs: interp.Runs, seed: int) -> dict:
    """Beyond the paper: a circuit for each task

    A search zeroes every MLP, and all of each head's attention along a relation, that the task can
    do without. It sees 20 sequences of length 30, and the scores come from 60 others, as a share of
    the whole model's teacher-forced accuracy. A mask that is computed from the true answer could
    carry that answer by itself, so "scrambled" keeps a circuit's masks and shuffles its queries and
    keys. "random" is circuits of the same size. Recomputed from the weights.
    """
    results: dict[str, object] = {}
    for title, model in first_seeds(runs.models(["six-task", "six-task-exact"])).items():
        found = {
            task: interp.find_circuit(
                model, model.suite.sample(80, 30, seed=seed, task=task), controls=5, seed=seed
            )
            for task in model.suite.task_names
        }
        scores = _by_task({task: circuit.scores for task, circuit in found.items()})
        summary = scores.pivot_table("faithfulness", "task", "condition", "min", sort=False).drop(
            columns="model"
        )
        sizes = [len(circuit.edges) for circuit in found.values()]
        results |= {
            f"{title}: circuits": interp.plot_circuit(found),
            f"{title}: what the tasks share": interp.plot_shared_edges(found),
            f"{title}: faithfulness, the lower of item and label": summary.assign(edges=sizes),
            f"{title}: scores": scores,
            f"{title}: edges": _by_task({task: circuit.table for task, circuit in found.items()}),
        }
    return results or not_run()


@interp.experiment
def attention_weights(runs: interp.Runs) -> dict:
    """Beyond the paper: layer 0, read from its weights

    A token's embedding is a sum of parts, so layer 0's score for a query and a key is exactly a sum
    of these cells, one for each value of the query with each value of the key.
    """
    results: dict[str, object] = {}
    for title, model in first_seeds(on_the_papers_model(runs).models(["sort", "six-task"])).items():
        tables = interp.attention_tables(model)
        results |= {title: interp.plot_attention_tables(tables), f"{title}: data": tables}
    return results or not_run()


def _by_task(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["task"]).reset_index("task").reset_index(drop=True)
