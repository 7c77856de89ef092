"""A probe of your own. Run it with: sortlens run examples/my_probe.py --model six-task"""

from sklearn.linear_model import RidgeClassifier

import interp


def ends_its_shape(meta):
    return meta["shape"] != meta["next_shape"]


@interp.experiment
def group_ends(model, seed):
    """Where does the model know that a shape group is about to end?"""
    batch = model.suite.sample(100, length=20, seed=seed, task="sort_shape")
    sites = ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post"]
    scores = interp.sweep_probes(model, batch, sites, ends_its_shape, estimator=RidgeClassifier())
    return {"probes": interp.plot_probes(scores), "scores": scores}
