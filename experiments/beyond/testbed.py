"""Our own methods on the testbed, beside blind ones, which never run the model."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import product

import pandas as pd
from scipy.special import stdtrit

import interp
from experiments.findings import SEED_DOTS, Number, draw_numbers, draw_summary
from experiments.measurements import Arguments, measurement
from experiments.presenting import percent, pick, plain
from interp.tasks.sort_keys import column_of, sort_keys
from interp.testbed import cases, scoring
from interp.testbed.methods import METHODS, TRACKS, sizes


def by_layer(track: str, model: interp.Transformer, batch: interp.Batch) -> pd.Series:
    """From the name alone: the earlier, the higher."""
    layers = {name: re.findall(r"L(\d)", name) for name in TRACKS[track](model)}
    return -pd.Series({name: sum(map(int, found)) for name, found in layers.items()})


def weight_norm(track: str, model: interp.Transformer, batch: interp.Batch) -> pd.Series:
    """The norm of a head's `W_V` times that of its `W_O`. An edge has the sum of its ends'."""
    norms = {}
    for layer, block in enumerate(model.blocks):
        for head, (W_V, W_O) in enumerate(zip(block.attn.W_V, block.attn.W_O, strict=True)):
            norms[f"L{layer}H{head}"] = (W_V.norm() * W_O.norm()).item()
    heads = {name: re.findall(r"L\dH\d+", name) for name in TRACKS[track](model)}
    return sizes({name: sum(norms[head] for head in found) for name, found in heads.items()})


def task_keys(model: interp.Transformer, batch: interp.Batch, site: str) -> dict[str, bool]:
    """The features that the task sorts by."""
    keys = map(column_of, sort_keys(model.suite, model.suite.tasks[batch.task[0]]))
    return dict.fromkeys(TRACKS["features"](model), False) | dict.fromkeys(keys, True)


BLIND = {
    track: {rule.__name__: partial(rule, track) for rule in (by_layer, weight_norm)}
    for track in ("parts", "edges")
} | {"features": {"task_keys": task_keys}}


def _subjects() -> dict[str, Arguments]:
    return {
        f"{track} of {case}": {"case": case, "track": track, "methods": [*ours, *BLIND[track]]}
        for track, ours in METHODS.items()
        for case in cases.NAMES
    }


def _members_and_sizes(arguments: Arguments) -> Arguments:
    members = [interp.load(run) for run in cases.TRAINED.get(arguments["case"], ())]
    return {"rows": scoring.ROWS[arguments["track"]], "length": cases.LENGTH, "members": members}


@measurement("testbed", _subjects, depends_on=_members_and_sizes)
def method_scores(
    case: str, track: str, methods: list[str], seeds: Sequence[int] = (0, 1, 2, 3, 4)
) -> pd.DataFrame:
    tables = []
    for seed, name in product(seeds, methods):
        scores = interp.score_method(BLIND[track].get(name, name), track, cases=case, seed=seed)
        tables.append(scores.assign(method=name))
    return pd.concat(tables, ignore_index=True).round(4)


@interp.experiment
def testbed() -> dict:
    """Our methods against a known answer

    Each model of the testbed is two small ones behind a gate, which passes one of them for each
    task. So every head and edge that is scored is busy, and only the gate makes it used or unused.
    Each member has two traps: redundancy, in three heads of which any two are enough; and
    saturation, in a head that is needed and has no gradient. A method's AUROC is the chance that it
    ranks something used above something unused. Blind methods never run the model, and show chance.

    This is a quick test against known answers and known traps, and no measure of a method on a
    language model. "Used" is defined by resampling, which favours the methods that resample.
    """
    scores = method_scores.table().reset_index(drop=True).fillna({"fooled_by": ""})
    is_blind = scores["method"].isin({"random"}.union(*BLIND.values()))
    scores["method"] = scores["method"].mask(is_blind, scores["method"] + " (blind)")
    by_track = {track: pick(scores, track=track).dropna(axis=1) for track in TRACKS}
    tables = {track: by_method(lines) for track, lines in by_track.items()}
    by_seed = scores.pivot_table("auroc", ["track", "method"], "seed")
    best = [(track, table.index[0]) for track, table in tables.items()]
    blind = scores[is_blind].groupby(["track", "method"])["auroc"].mean()
    numbers = [
        Number(f"{method}, for {track}", (seeds := by_seed.loc[track, method]).mean(), plain, seeds)
        for track, method in [*best, blind.idxmin(), blind.idxmax()]
    ]

    curves = pd.wide_to_long(
        by_track["edges"].reset_index(), "faithfulness", "index", "size", sep="_"
    ).reset_index()
    curves = with_intervals(curves, ["method", "size"], "faithfulness").reset_index()
    figure, curves = draw_summary(curves, "size", "method", xlabel="edges kept", size=(7, 3.2))
    figure.axes[0].set_xscale("log", base=2)
    figure.axes[0].set_xticks(scoring.CIRCUIT_SIZES, map(str, scoring.CIRCUIT_SIZES))

    caption = (
        "The mean AUROC with its 95% interval over seeds, the mean cost in passes, and the share "
        "of cases, tasks and seeds on which each trap fooled the method."
    )
    *leaders, lowest, highest = numbers
    quoted = ", ".join(f"{plain(number.value)} ({number.words})" for number in leaders)
    return {
        "finding": f"The best AUROCs are {quoted}; blind methods score from "
        f"{plain(lowest.value)} to {plain(highest.value)}.",
        f"The best and the blind\n{SEED_DOTS}": draw_numbers(numbers),
        **{f"{track.capitalize()}\n{caption}": table for track, table in tables.items()},
        "Faithfulness against size\nThe share of the model's right steps that a method's top edges "
        "restore, when all others are resampled.": (figure, curves),
        "The data": {"By case, task and seed": scores},
        "source": method_scores.source,
    }


def with_intervals(lines: pd.DataFrame, by: list[str], metric: str) -> pd.DataFrame:
    """Student's 95% interval over the seeds' means."""
    seeds = lines.groupby([*by, "seed"], sort=False)[metric].mean().groupby(by, sort=False)
    mean, reach = seeds.mean(), seeds.sem() * stdtrit(seeds.count() - 1, 0.975)
    return pd.DataFrame({"metric": metric, "mean": mean, "low": mean - reach, "high": mean + reach})


def by_method(lines: pd.DataFrame) -> pd.DataFrame:
    """In words, with the best first."""
    auroc = with_intervals(lines, ["method"], "auroc")[["mean", "low", "high"]].clip(0, 1)
    auroc = auroc.sort_values("mean", ascending=False, kind="stable").map(plain)
    interval = auroc["low"] + " to " + auroc["high"]
    table = pd.DataFrame({"AUROC": auroc["mean"], "interval": interval})
    kinds = lines["case"].str.split().str[0].rename(None)
    by_kind = lines.pivot_table("auroc", "method", kinds, sort=False).map(plain)
    passes = lines.groupby("method")["passes"].mean().map("{:.1f}".format)
    traps = lines["fooled_by"].str.get_dummies(", ").drop(columns="", errors="ignore")
    return table.join([by_kind, passes, traps.groupby(lines["method"]).mean().map(percent)])
