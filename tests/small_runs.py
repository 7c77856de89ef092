"""Runs that take a moment."""

import training


def tiny(**recipe):
    return training.Config(
        suite={"tasks": ["copy", "reverse"], "n_labels": 8},
        architecture={"heads": (1, 2), "d_model": 32, "d_mlp": 16},
        recipe={"steps": 12, "batch_size": 8, "lengths": (2, 4), "evaluations": 3}
        | {"validation_rows": 8, "warmup_steps": 2}
        | recipe,
        test_rows=8,
        decoded_rows=8,
    )


def train(config=None, **options):
    return training.train(config, **{"progress": False, "threads": 1} | options)


def stored(folder):
    return [(folder / name).read_bytes() for name in ("model.safetensors", "curves.csv")]
