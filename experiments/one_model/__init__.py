"""Experiments that take any one model."""

from experiments.one_model.ablation import ablation
from experiments.one_model.accuracy import accuracy
from experiments.one_model.attention import attention
from experiments.one_model.cross_decoding import cross_decoding
from experiments.one_model.variance import variance

EXPERIMENTS = (accuracy, ablation, attention, variance, cross_decoding)
