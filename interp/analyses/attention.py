"""What heads attend to: scores on named relations, and maps in the order of the answer."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp import limits
from interp.errors import InputError, check_choice
from interp.evaluation import summarize
from interp.evaluation.scores import with_conditions
from interp.execution.recording import Recorded, record, record_chunks
from interp.execution.routes import choose_route
from interp.model import Transformer
from interp.model.sites import Site, SiteNames, find_heads
from interp.model.sites import heads as all_heads
from interp.network.network import check_batch
from interp.tasks import NA, Batch, Relation, Roles
from interp.tasks.relations import Relations, find_relations
from interp.tasks.text import token_names


def score_heads(
    model: Transformer,
    batch: Batch,
    relations: Relations | None = None,
    *,
    role: Roles = "predicting",
    seed: int = 0,
) -> pd.DataFrame:
    """Measure the attention that each head gives to each relation, per task.

    A query counts only if some key stands in the relation to it, so tasks without groups have no
    group lines. Queries are averaged within a row, and then the rows, so that every length counts
    alike.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run, teacher-forced.
        relations: Relations, or their names. By default, every registered one.
        role: Which queries count.
        seed: For the intervals.

    Returns:
        The columns of `summarize`, with a line per `task`, `head` and `relation`. `uniform` is what
        a head would score by attending evenly to all that it can see, and `uses_answer` says
        whether the relation is computed from the true answer.

    Raises:
        InputError: For an unknown relation, or if no query has a key in any of them.

    Example:
        >>> import interp
        >>> model = interp.constructed_model()
        >>> scores = score_heads(model, model.suite.sample(4, length=8, task="copy"), "next_item")
        >>> scores.set_index("head")["mean"].idxmax()
        'L1H1'
    """
    found, heads = find_relations(relations), find_heads(model, all_heads(model))
    tables = []
    for rows, part, recorded in record_chunks(model, batch, map(_pattern_hook, heads)):
        patterns = _patterns(recorded, heads)
        visible = torch.arange(1, patterns.shape[-1] + 1)
        for relation in found:
            mask = torch.from_numpy(relation.mask(part.layout)) & part.mask(role)[:, :, None]
            queries = mask.any(2).sum(1)
            scores = (patterns.flatten(2) @ mask.flatten(1)[:, :, None].to(patterns))[..., 0]
            uniform = (mask.sum(2) / visible).sum(1) / queries
            lines = part.rows.set_axis(rows).assign(relation=relation.name, uniform=uniform.numpy())
            for site, score in zip(heads, scores.T / queries, strict=True):
                tables.append(lines.assign(head=site.name, attention=score.numpy()))
    table = pd.concat(tables).sort_index(kind="stable")
    if table["uniform"].isna().all():
        raise InputError(f"No query with role {role!r} has a key in these relations. Change one.")

    keys = ["task", "head", "relation"]
    summary = summarize(with_conditions(table, model), keys, "attention", seed=seed)
    summary = summary[summary["sequences"] > 0].join(table.groupby(keys)["uniform"].mean(), on=keys)
    uses_answer = {relation.name: relation.uses_answer(model.suite) for relation in found}
    return summary.assign(uses_answer=summary["relation"].map(uses_answer)).reset_index(drop=True)


def attention_to(
    model: Transformer, batch: Batch, relation: str | Relation, *, role: Roles = "predicting"
) -> pd.DataFrame:
    """Measure each head's attention on one relation, at each token.

    A mean over these lines weights each token alike, so long rows count for more. `score_heads`
    weights each row alike: to get its figure, average within `row` first.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run, teacher-forced.
        relation: A relation, or its name.
        role: Which queries to give lines for.

    Returns:
        The lines of `batch.meta` with `role`, and a column per head. That is NaN where no key
        stands in the relation.

    Raises:
        InputError: For several relations or an unknown one, or a batch too large to hold.
    """
    if isinstance(relation, list | tuple):
        raise InputError("attention_to takes one relation. For several, use score_heads.")
    (found,), heads = find_relations(relation), find_heads(model, all_heads(model))
    check_batch(model, batch)
    size = len(batch) * int(batch.suite.row_size(batch.lengths).max()) * len(heads)
    limits.check_size("The attention scores", size, limits.STORED_VALUES, "Use a smaller batch.")
    sums = torch.zeros(*batch.tokens.shape, len(heads))
    for rows, part, recorded in record_chunks(model, batch, map(_pattern_hook, heads)):
        mask = torch.from_numpy(found.mask(part.layout))
        on_keys = (_patterns(recorded, heads) * mask[:, None]).sum(-1)
        on_keys = on_keys.masked_fill(~mask.any(-1)[:, None], torch.nan)
        sums[rows, : mask.shape[1]] = on_keys.mT.float()
    table = batch.meta[batch.mask(role)[batch.mask()].numpy()].reset_index(drop=True)
    table[[site.name for site in heads]] = sums[batch.mask(role)].numpy()
    return with_conditions(table.assign(uses_answer=found.uses_answer(model.suite)), model)


@dataclass(frozen=True, eq=False)
class AttentionMaps:
    """One row's attention, with queries and keys in the same order.

    Attributes:
        patterns: [head, query, key]. Index `i` on either axis is position `positions[i]`.
        heads: The heads' names.
        tokens: The tokens' names, in the order of the axes.
        meta: Their lines of `batch.meta`.
        group_starts: The name of the group that begins at an index, among inputs and outputs.
        order: Whether the input items are in "input" or in "output" order.
        intervention: What was being done to the model.
    """

    patterns: Float[np.ndarray, "head query key"]
    heads: list[str]
    tokens: list[str]
    meta: pd.DataFrame
    group_starts: dict[int, str]
    order: str
    intervention: str

    @property
    def positions(self) -> np.ndarray:
        """The position in the row of each index of the axes."""
        return self.meta["pos"].to_numpy()

    @property
    def table(self) -> pd.DataFrame:
        """A line per head, query and key, which are given by position."""
        levels = [self.heads, self.positions, self.positions]
        index = pd.MultiIndex.from_product(levels, names=["head", "query", "key"])
        return pd.DataFrame({"attention": self.patterns.ravel()}, index).reset_index()


def attention_maps(
    model: Transformer,
    batch: Batch,
    row: int = 0,
    *,
    order: str = "output",
    heads: SiteNames | None = None,
) -> AttentionMaps:
    """Read one row's attention patterns, for `plot_attention`.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to choose from.
        row: Which of them.
        order: With "output", the input items are put in the answer's order, so that attention to
            the next item is a diagonal. With "input" they stay as they are.
        heads: Names such as "L1H0". By default, all.

    Returns:
        The maps.

    Raises:
        InputError: For a row that the batch does not have, or an unknown head.
    """
    check_batch(model, batch)
    check_choice("order", order, ["input", "output"])
    if not isinstance(row, int | np.integer) or not 0 <= row < len(batch):
        raise InputError(f"Row {row!r} is not in this batch. Choose from 0 to {len(batch) - 1}.")
    sites, own = find_heads(model, all_heads(model) if heads is None else heads), batch[row]
    hooks = [_pattern_hook(site) for site in sites]
    if choose_route(model, "record").calls_forward:
        recorded = {name: each[row] for name, each in record(model, batch.tokens, hooks).items()}
    else:
        recorded = {
            name: each[0]
            for name, each in record(model, own.tokens, hooks, np.array([row])).items()
        }

    positions, starts = np.arange(own.tokens.shape[1]), {}
    if order == "output":
        is_input = own.layout.mask("input")[0]
        positions[is_input] = positions[is_input][own.layout["rank"][0, is_input].argsort()]
        task, group = batch.suite.tasks[own.task[0]], own.layout["group"][0, positions]
        values = batch.suite.vocab.value_names
        (indices,) = np.nonzero((group != NA) & (np.diff(group, prepend=NA) != 0))
        starts = {int(index): values[str(task.group_by)][group[index]] for index in indices}

    patterns = torch.stack([recorded[_pattern_hook(site)][site.head] for site in sites])
    return AttentionMaps(
        patterns=patterns.float().cpu().numpy()[:, positions][:, :, positions],
        heads=[site.name for site in sites],
        tokens=token_names(batch.suite, own.tokens[0, positions]),
        meta=own.meta.iloc[positions].reset_index(drop=True).assign(row=row),
        group_starts=starts,
        order=order,
        intervention=model.intervention,
    )


def _patterns(recorded: Recorded, heads: list[Site]) -> Float[Tensor, "batch head query key"]:
    return torch.stack([recorded[_pattern_hook(site)][:, site.head] for site in heads], dim=1)


def _pattern_hook(site: Site) -> str:
    return f"blocks.{site.layer}.attn.hook_pattern"
