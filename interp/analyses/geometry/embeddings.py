"""The label and task embeddings, read from the weights."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy import stats
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics.pairwise import cosine_similarity

from interp.analyses.geometry.projection import principal_scores
from interp.errors import InputError
from interp.evaluation.provenance import with_provenance
from interp.limits import check_whole
from interp.model.transformer import Transformer
from interp.seeds import stream


def label_modes(model: Transformer, n: int = 10) -> pd.DataFrame:
    """The strongest patterns in the label embeddings. Ordered labels give smooth waves.

    Args:
        model: A model that embeds labels.
        n: How many patterns.

    Returns:
        A line per `label` and `mode`. `value` is the centred embeddings' left singular vector,
        scaled by its singular value, and `variance_share` is the mode's share of the variance.

    Raises:
        InputError: If the embeddings are constant, or hold NaN.
    """
    scores, shares = principal_scores(_finite(model.W_pos), n)
    table = pd.DataFrame(scores).rename_axis(index="label", columns="mode")
    table = table.melt(value_name="value", ignore_index=False).reset_index()
    table["variance_share"] = shares[table["mode"].to_numpy(dtype=int)]
    return with_provenance(table, model)


def label_order(model: Transformer, *, permutations: int = 200, seed: int = 0) -> pd.DataFrame:
    """How ordered the label embeddings are.

    Args:
        model: A model that embeds labels.
        permutations: How often to shuffle the labels, for the range of chance.
        seed: For the shuffles.

    Returns:
        One line. `order` is the rank correlation, over pairs of labels, of their difference with
        the distance between their embeddings: 1 if they lie on a line. With the labels shuffled,
        95% of values fall from `chance_low` to `chance_high`.

    Raises:
        InputError: For fewer than three labels, or embeddings that hold NaN.
    """
    embeddings = _finite(model.W_pos)
    if len(embeddings) < 3:
        raise InputError("An order needs at least three labels.")
    distances = squareform(stats.rankdata(pdist(embeddings)))
    gaps = stats.rankdata(pdist(np.arange(len(embeddings))[:, None]))

    def correlation(order: np.ndarray) -> float:
        return np.corrcoef(gaps, squareform(distances[np.ix_(order, order)]))[0, 1]

    rng = stream(seed, "label order")
    labels = np.arange(len(embeddings))
    count = check_whole("permutations", permutations)
    by_chance = [correlation(rng.permutation(labels)) for _ in range(count)]
    low, high = np.quantile(by_chance, [0.025, 0.975])
    line = {"order": correlation(labels), "chance_low": low, "chance_high": high}
    return with_provenance(pd.DataFrame([line]), model)


def task_similarity(model: Transformer) -> pd.DataFrame:
    """Compare the embeddings of the task tokens.

    Args:
        model: A model of two tasks or more.

    Returns:
        The `cosine` between each `task` and each `other`, a line each.

    Raises:
        InputError: If the model has one task, or its embeddings hold NaN.
    """
    names = model.suite.task_names
    if len(names) < 2:
        raise InputError("This model has one task, so there are no task embeddings to compare.")
    task_tokens = torch.arange(1, model.suite.vocab.eos, device=model.cfg.device)
    embeddings = _finite(model.embed.forward(task_tokens))
    pairs = pd.MultiIndex.from_product([names, names], names=["task", "other"])
    table = pd.DataFrame({"cosine": cosine_similarity(embeddings).ravel()}, pairs).reset_index()
    return with_provenance(table, model)


def _finite(embeddings: Float[torch.Tensor, "row d_model"]) -> Float[np.ndarray, "row d_model"]:
    if not embeddings.isfinite().all():
        raise InputError("The embeddings hold NaN or infinity. Check the model's weights.")
    return embeddings.detach().cpu().double().numpy()
