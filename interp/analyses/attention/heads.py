"""Attention patterns: head scores on named relations, and maps in the order of the answer."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp import limits
from interp.errors import InputError, check_choice
from interp.evaluation.answers import generated_meta, generated_tokens, widened_to
from interp.evaluation.provenance import with_provenance
from interp.evaluation.summary import summarize
from interp.model.hook_points import is_hooked
from interp.model.inputs import Lists, as_batch, check_batch
from interp.model.running.capture import Captured, capture, capture_chunks
from interp.model.running.routes import choose_route
from interp.model.sites import Site, SiteNames, find_heads, heads as all_heads
from interp.model.transformer import Transformer
from interp.tasks import NA, PAD, Batch, Layout, Relation, Roles, Selection, Where
from interp.tasks.relations import Relations, find_relations


def score_heads(
    model: Transformer,
    batch: Batch,
    relations: Relations | None = None,
    *,
    role: Roles = "predicting",
    where: Where = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Measure the attention that each head gives to each relation, per task.

    A query counts only if some key stands in the relation to it, so tasks without groups have no
    group lines. Queries are averaged within a row, and then the rows, so that every length counts
    alike.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run, under teacher forcing.
        relations: Relations, or their names. By default, every registered one.
        role: Which queries count.
        where: Only the queries that pass a test of their columns, or are true in booleans.
        seed: For the intervals.

    Returns:
        The columns of `summarize`, with a line per `task`, `head` and `relation`. `uniform` is what
        a head would score by attending evenly to all that it can see, and `uses_answer` says
        whether the relation or `where` is computed from the true answer.

    Raises:
        InputError: For an unknown relation, or if no query has a key in any of them.

    Examples:
        >>> import interp
        >>> model = interp.constructed_model()
        >>> scores = score_heads(model, model.suite.sample(4, length=8, task="copy"), "next_item")
        >>> scores.set_index("head")["mean"].idxmax()
        'L1H1'
    """
    chosen_relations = find_relations(relations)
    heads = find_heads(model, all_heads(model))
    check_batch(model, batch)
    queries, tables = Selection.in_batch(batch, role, where), []
    for rows, part, captured in capture_chunks(model, batch, map(_pattern_hook, heads)):
        patterns, counts = _patterns(captured, heads), queries.mask(part.layout, rows)
        for relation in chosen_relations:
            mask = torch.from_numpy(relation.mask(part.layout) & counts[:, :, None])
            by_head, uniform = _mean_attention(patterns, mask)
            lines = part.rows.set_axis(rows).assign(relation=relation.name, uniform=uniform.numpy())
            for site, attention in zip(heads, by_head, strict=True):
                tables.append(lines.assign(head=site.name, attention=attention.numpy()))
    table = pd.concat(tables).sort_index(kind="stable")
    if table["uniform"].isna().all():
        raise InputError(f"No query with role {role!r} has a key in these relations. Change one.")

    keys = ["task", "head", "relation"]
    summary = summarize(with_provenance(table, model, batch), keys, "attention", seed=seed)
    summary = summary[summary["sequences"] > 0].join(table.groupby(keys)["uniform"].mean(), on=keys)
    uses_answer = {
        relation.name: relation.uses_answer(model.suite) or queries.uses_answer
        for relation in chosen_relations
    }
    return summary.assign(uses_answer=summary["relation"].map(uses_answer)).reset_index(drop=True)


def attention_to(
    model: Transformer,
    batch: Batch,
    relation: str | Relation,
    *,
    role: Roles = "predicting",
    where: Where = None,
) -> pd.DataFrame:
    """Measure each head's attention on one relation, at each token.

    A mean over these lines weights each token alike, so long rows count for more. `score_heads`
    weights each row alike: to get its figure, average within `row` first.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to run, under teacher forcing.
        relation: A relation, or its name.
        role: Which queries to give lines for.
        where: Only the queries that pass a test of their columns, or are true in booleans.

    Returns:
        The lines of `batch.meta` with `role`, and a column per head. That is NaN where no key
        stands in the relation.

    Raises:
        InputError: For several relations or an unknown one, or a batch too large to hold.
    """
    if isinstance(relation, list | tuple):
        raise InputError("attention_to takes one relation. For several, use score_heads.")
    (chosen_relation,) = find_relations(relation)
    heads = find_heads(model, all_heads(model))
    check_batch(model, batch)
    size = len(batch) * int(batch.row_sizes.max()) * len(heads)
    limits.check_size("The attention scores", size, limits.STORED_VALUES, "Use a smaller batch.")

    sums = torch.zeros(*batch.tokens.shape, len(heads))
    for rows, part, captured in capture_chunks(model, batch, map(_pattern_hook, heads)):
        mask = torch.from_numpy(chosen_relation.mask(part.layout))
        on_keys = (_patterns(captured, heads) * mask[:, None]).sum(-1)
        on_keys = on_keys.masked_fill(~mask.any(-1)[:, None], torch.nan)
        sums[rows, : mask.shape[1]] = on_keys.mT.float()

    is_chosen = batch.mask(role, where)
    table = batch.meta[is_chosen[batch.mask()].numpy()].reset_index(drop=True)
    table[[site.name for site in heads]] = sums[is_chosen].numpy()
    queries = Selection.of(model.suite, role, where)
    table["uses_answer"] = chosen_relation.uses_answer(model.suite) or queries.uses_answer
    return with_provenance(table, model, batch)


@dataclass(frozen=True, eq=False)
class AttentionMaps:
    """One row's attention, with queries and keys in the same order.

    Attributes:
        patterns: [head, query, key]. Index `i` on either axis is position `positions[i]`.
        heads: The heads' names.
        tokens: The tokens' names, in the order of the axes. One that the model got wrong also says
            what was wanted.
        meta: Their lines of `batch.meta`, or on the model's own answer, as `collect` gives them.
        group_starts: The name of the group that begins at an index, among inputs and outputs.
        order: Whether the input items are in "input" or in "output" order.
        intervention: What was being done to the model.
        mode: Whether the answer is the true one ("teacher") or the model's own.
    """

    patterns: Float[np.ndarray, "head query key"]
    heads: list[str]
    tokens: list[str]
    meta: pd.DataFrame
    group_starts: dict[int, str]
    order: str
    intervention: str
    mode: str = "teacher"

    @property
    def positions(self) -> np.ndarray:
        """The position in the row of each index of the axes."""
        return self.meta["pos"].to_numpy()

    @property
    def queries(self) -> np.ndarray:
        """The indices that predict an answer item, and where tasks select also the one for EOS."""
        if "kept" not in self.meta:
            return np.flatnonzero(self.meta["step"].notna())
        roles = list(self.meta["role"])
        first = roles.index("eos") + (1 if roles[0] == "task" else 0)
        return np.arange(first, max(len(roles) - 1, first + 1))

    @property
    def table(self) -> pd.DataFrame:
        """A line per head, query and key, which are given by position.

        On the model's own answer, it has the query's `next_`, `wanted_` and `said_right` too.
        """
        levels = [self.heads, self.positions, self.positions]
        index = pd.MultiIndex.from_product(levels, names=["head", "query", "key"])
        table = pd.DataFrame({"attention": self.patterns.ravel()}, index).reset_index()
        if self.mode == "teacher":
            return table
        said = self.meta.set_index("pos").filter(regex="^(next_|wanted_|said_right)")
        return table.join(said, on="query")


def attention_maps(
    model: Transformer,
    batch: Lists,
    row: int = 0,
    *,
    order: str = "output",
    heads: SiteNames | None = None,
    mode: str = "teacher",
) -> AttentionMaps:
    """Read one row's attention patterns, for `plot_attention`.

    Args:
        model: It runs with whatever hooks and interventions are on it.
        batch: The rows to choose from, or text such as "copy: red circle solid, ...".
        row: Which of them.
        order: With "output", the input items are put in the answer's order, so that attention to
            the next item is a diagonal. Dropped items come last. With "input" none is moved.
        heads: Names such as "L1H0". By default, all.
        mode: "teacher" is teacher forcing. "rollout" and "free" show the model on its own answer.

    Returns:
        The maps.

    Raises:
        InputError: For a row that the batch does not have, or an unknown head.
    """
    batch = as_batch(model, batch, one_each=True)
    check_choice("order", order, ["input", "output"])
    if not isinstance(row, int | np.integer) or not 0 <= row < len(batch):
        raise InputError(f"Row {row!r} is not in this batch. Choose from 0 to {len(batch) - 1}.")
    sites = find_heads(model, all_heads(model) if heads is None else heads)

    # A hook or a patch may count on the whole batch.
    run, line = (batch, row) if is_hooked(model) or model.changes() else (batch[row], 0)
    tokens = generated_tokens(model, run, mode)
    patterns = _patterns_of_row(model, tokens, line, sites).float().cpu().numpy()

    one_row = batch[row]
    size = max(one_row.tokens.shape[1], int((tokens[line] != PAD).sum()))
    said, due = tokens[[line], :size], widened_to(one_row.tokens, size)
    layout = Layout(model.suite, said)
    positions = _positions(layout, order)
    meta = one_row.meta if mode == "teacher" else generated_meta(one_row, said)
    names = (model.suite.vocab.token_names(side[0, positions]) for side in (said, due))
    return AttentionMaps(
        patterns=patterns[:, positions][:, :, positions],
        heads=[site.name for site in sites],
        tokens=[
            name if name == wanted else f"{name} (wanted {wanted.replace('<pad>', 'nothing')})"
            for name, wanted in zip(*names, strict=True)
        ],
        meta=meta.iloc[positions].reset_index(drop=True).assign(row=row),
        group_starts=_group_starts(layout, positions) if order == "output" else {},
        mode=mode,
        order=order,
        intervention=model.intervention,
    )


def _mean_attention(
    patterns: Float[Tensor, "batch head query key"], mask: Bool[Tensor, "batch query key"]
) -> tuple[Float[Tensor, "head batch"], Float[Tensor, " batch"]]:
    """Each head's attention inside `mask`, and a uniform head's, per query that has a key there."""
    n_queries = mask.any(2).sum(1)
    n_visible_keys = torch.arange(1, patterns.shape[-1] + 1)
    totals = (patterns.flatten(2) @ mask.flatten(1)[:, :, None].to(patterns))[..., 0]
    uniform_totals = (mask.sum(2) / n_visible_keys).sum(1)
    return totals.T / n_queries, uniform_totals / n_queries


def _patterns_of_row(
    model: Transformer, tokens: Int[Tensor, "batch pos"], row: int, heads: list[Site]
) -> Float[Tensor, "head query key"]:
    hooks = [_pattern_hook(site) for site in heads]
    if not choose_route(model, "capture").chunked:  # a user's hook may count on the whole batch
        captured, line = capture(model, tokens, hooks), row
    else:
        alone = tokens[row][tokens[row] != PAD][None]
        captured, line = capture(model, alone, hooks, np.array([row])), 0
    return torch.stack([captured[_pattern_hook(site)][line, site.head] for site in heads])


def _positions(one_row: Layout, order: str) -> Int[np.ndarray, " pos"]:
    """The row's positions, with its input items in this order."""
    (positions,) = one_row.mask()[0].nonzero()
    if order == "output":
        (is_input,) = one_row.mask("input")[0].nonzero()
        ranks = one_row["rank"][0, is_input]
        positions[is_input] = positions[is_input][np.lexsort([ranks, ranks == NA])]
    return positions


def _group_starts(one_row: Layout, positions: Int[np.ndarray, " pos"]) -> dict[int, str]:
    """Each group's name, by the index into `positions` at which it begins."""
    task = one_row.suite.tasks[one_row.tasks[0]]
    value_names = one_row.suite.vocab.value_names
    group = np.where(one_row["rank"] == NA, NA, one_row["group"])[0, positions]
    starts = np.flatnonzero((group != NA) & (np.diff(group, prepend=NA) != 0))
    return {int(index): value_names[str(task.group_by)][group[index]] for index in starts}


def _patterns(captured: Captured, heads: list[Site]) -> Float[Tensor, "batch head query key"]:
    return torch.stack([captured[_pattern_hook(site)][:, site.head] for site in heads], dim=1)


def _pattern_hook(site: Site) -> str:
    return f"blocks.{site.layer}.attn.hook_pattern"
