"""Variance partitioning: how much of the activations does each factor explain?"""
