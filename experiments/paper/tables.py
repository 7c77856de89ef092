from importlib import resources

import pandas as pd

import interp
from experiments.paper.seeds import pick, section
from training.presets import TABLE_S2, TABLE_S3

_KEYS = ["name", "task", "measure"]


@section
def tables(runs: interp.Runs) -> dict:
    """Tables S2 and S3

    Teacher-forced accuracy on lengths 26 to 50, in percent: the mean and standard deviation over
    seeds, beside the figures that Li and McClelland report for four seeds. Read from the recorded
    runs. An empty cell has not been run.
    """
    with resources.files(__package__).joinpath("reported.csv").open(encoding="utf-8") as file:
        table = pd.read_csv(file, comment="#")
    final = pick(runs.metrics, lengths="longer", mode="teacher")
    final = final.rename(columns={"item_accuracy": "item", "label_accuracy": "label"})
    ours = final.melt(["name", "task", "recipe"], ["item", "label"], "measure")
    for recipe, own in pick(ours, name=list(table["name"].unique())).groupby("recipe"):
        percent = own.assign(value=100 * own["value"]).groupby(_KEYS)["value"]
        summary = percent.agg(mean="mean", sd="std", seeds="count").round(2)
        table = table.join(summary.astype({"seeds": "Int64"}).add_prefix(f"{recipe}_"), on=_KEYS)
    return {
        "Table S2": pick(table, name=list(TABLE_S2)).reset_index(drop=True),
        "Table S3, all tasks": pick(table, name=list(TABLE_S3), task="all").reset_index(drop=True),
        "Table S3": pick(table, name=list(TABLE_S3)).reset_index(drop=True),
        "the runs": runs.table,
    }
