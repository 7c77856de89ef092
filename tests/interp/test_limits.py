import pytest
import torch

import interp
import training
from interp import InputError, limits


@pytest.mark.parametrize("encoding", ["label", "sinusoidal"])
def test_the_limit_counts_every_parameter_before_any_is_made(
    make_model, other_suite, monkeypatch, encoding
):
    size = sum(weight.numel() for weight in make_model(other_suite, encoding=encoding).parameters())
    monkeypatch.setattr(limits, "PARAMETERS", size - 1)
    monkeypatch.setattr(torch, "empty", None)
    with pytest.raises(InputError, match=f"parameters would be {size:,}"):
        make_model(other_suite, encoding=encoding)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architecture": {"d_model": 8192, "d_mlp": 2900}}, "parameters"),
        ({"recipe": {"validation_rows": 10**6, "lengths": (1, 125)}}, "validation_rows"),
        ({"recipe": {"name": "paper", "dataset_size": 10**7, "lengths": (1, 125)}}, "dataset_size"),
    ],
)
def test_a_configuration_that_is_too_large_is_refused_at_once(fields, message):
    feature = interp.Feature(name="word", values=[f"w{index}" for index in range(300)])
    suite = interp.Suite(features=[feature], tasks=["copy"], n_labels=4096)
    with pytest.raises(InputError, match=message):
        training.Config(suite=suite, **fields)
