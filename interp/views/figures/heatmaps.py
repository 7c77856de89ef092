"""Heat maps of means: effects, attributions, attention scores and similarities."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from interp.errors import InputError
from interp.views import words
from interp.views.figures import facets, marks
from interp.views.figures.facets import Metrics
from interp.views.figures.panels import PanelNeeds, Panels, Size, Target, panels

_MOST_ROWS = 200


def plot_effects(
    effects: pd.DataFrame, metric: Metrics = None, *, size: Size = None, ax: Target = None
) -> Figure:
    """A heat map of ablation or activation patching: components by tasks, a panel for each metric.

    Args:
        effects: What `ablation_effects` or `patching_effects` returned. Each unit or edge gets a
            row of its own.
        metric: The metrics to draw. By default item accuracy, or for patching "log_prob_diff".
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure.

    Raises:
        InputError: For an unknown metric, over 200 rows, or if two lines share a cell.
    """
    facets.require(effects, "metric", "mean", "task")
    effects = effects.assign(component=_row_names(effects))
    parts = facets.split_effects(effects, metric, by=[], cell=["component", "task"])
    grids = _grids(pd.concat(part.table for part in parts), parts, "component", "task")

    metrics = [part.names["metric"] for part in parts]
    needs = grid_needs(grids, n_scales=len(set(metrics)))
    with panels([part.title() for part in parts], needs, size, ax) as page:
        for name in dict.fromkeys(metrics):
            chosen = [index for index, other in enumerate(metrics) if other == name]
            end = max(marks.largest(grids[index]) for index in chosen)
            axes = [page.axes[index] for index in chosen]
            images = [marks.heatmap(page.axes[i], grids[i], -end, end) for i in chosen]
            page.colorbar(images[0], axes)
        _name_outer(page, grids[0])
    return page.figure


def plot_attribution(attribution: pd.DataFrame, *, size: Size = None, ax: Target = None) -> Figure:
    """Direct logit attribution as components by tasks, with a panel for each field, on one scale.

    Args:
        attribution: What `logit_attribution` returned.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure.

    Raises:
        InputError: For another table, or if two lines share a cell.
    """
    facets.require(attribution, "component", "task", "mean")
    parts = facets.split(attribution, ["field"], ["component", "task"])
    grids = _grids(attribution, parts, "component", "task")
    end = marks.largest(attribution["mean"])
    with panels([part.title() for part in parts], grid_needs(grids), size, ax) as page:
        _draw_on_one_scale(page, grids, -end, end, "added to the right logit", decimals=1)
    return page.figure


def plot_head_scores(scores: pd.DataFrame, *, size: Size = None, ax: Target = None) -> Figure:
    """Heads by relations, above what uniform attention would score, with a panel for each task.

    Args:
        scores: What `score_heads` returned.
        size: The figure's (width, height) in inches.
        ax: Axes to draw in: one for each panel, or one to divide.

    Returns:
        The figure. A cell is grey where a task has no such relation.

    Raises:
        InputError: For another table, or if two lines share a cell.
    """
    facets.require(scores, "task", "head", "relation", "mean", "uniform", "uses_answer")
    uniform = scores.drop_duplicates(
        list(scores.filter(["task", "relation", "model", "intervention", "sample"]))
    )
    both = pd.concat([scores, uniform.assign(head="uniform", mean=uniform["uniform"])])
    parts = facets.split(both, ["task"], ["head", "relation"])
    marked = {words.value("relation", name) for name in scores["relation"][scores["uses_answer"]]}
    grids = [
        cells.rename(columns={name: f"{name} *" for name in marked})
        for cells in _grids(both, parts, "head", "relation")
    ]
    with panels([part.title() for part in parts], grid_needs(grids), size, ax) as page:
        _draw_on_one_scale(page, grids, 0, 1, "attention")
        if marked:
            page.note("* computed from the true answer")
    return page.figure


def plot_task_similarity(
    similarity: pd.DataFrame, *, size: Size = None, ax: Target = None
) -> Figure:
    """The cosine between each two tasks' embeddings.

    Args:
        similarity: What `task_similarity` returned.
        size: The figure's (width, height) in inches.
        ax: The axes to draw in.

    Returns:
        The figure.

    Raises:
        InputError: For another table, or if two lines share a cell.
    """
    facets.require(similarity, "task", "other", "cosine")
    similarity = similarity.assign(mean=similarity["cosine"])
    parts = facets.split(similarity, [], ["task", "other"])
    grids = _grids(similarity, parts, "task", "other")
    titles = [part.title() or "task embeddings" for part in parts]
    with panels(titles, grid_needs(grids, row_height=0.3), size, ax) as page:
        _draw_on_one_scale(page, grids, -1, 1, "cosine similarity")
    return page.figure


def grid_needs(
    grids: Sequence[pd.DataFrame], n_scales: int = 1, row_height: float = 0.17
) -> PanelNeeds:
    n_rows, n_columns = (max(cells.shape[side] for cells in grids) for side in (0, 1))
    return PanelNeeds(
        width=max(0.19 * n_columns, 1.2) + (0.45 if n_scales > 1 else 0),
        height=max(row_height * n_rows, 0.7) + 0.35,
        beside=max(marks.room_for(list(cells.index)) for cells in grids) + 0.55,
        below=0.7 * max(marks.room_for(list(cells.columns)) for cells in grids) + 0.2,
        widest=max(0.42 * n_columns, 2.2),
    )


def _row_names(effects: pd.DataFrame) -> list[str]:
    """Tables that were joined may have a component in some lines, and a unit or edge in others."""
    facets.require(effects, "edge" if "edge" in effects else "component")
    names = []
    for component, unit, edge in effects.reindex(columns=["component", "unit", "edge"]).to_numpy():
        name = edge if pd.isna(component) else component
        names.append(name if pd.isna(unit) else f"{words.value('component', name)}[{int(unit)}]")
    if len(set(names)) > _MOST_ROWS:
        raise InputError(
            f"{len(set(names))} rows are too many to read. Keep up to {_MOST_ROWS}, or draw units "
            "with plot_summary(effects, x='unit', hue='task') and edges with plot_edges."
        )
    return names


def _grids(table: pd.DataFrame, parts: list[facets.Facet], y: str, x: str) -> list[pd.DataFrame]:
    """Each part's means, all with the same rows and columns, which are named in words."""
    rows, columns = table[y].unique(), table[x].unique()
    return [
        facets.grid(part.table, y, x, "mean")
        .reindex(index=rows, columns=columns)
        .set_axis(facets.names(y, rows))
        .set_axis(facets.names(x, columns), axis=1)
        for part in parts
    ]


def _draw_on_one_scale(
    page: Panels, grids: list[pd.DataFrame], low: float, high: float, label: str, decimals: int = 2
) -> None:
    for axis, cells in zip(page.axes, grids, strict=True):
        image = marks.heatmap(axis, cells, low, high, decimals)
    page.colorbar(image, page.axes, label)
    _name_outer(page, grids[0])


def _name_outer(page: Panels, cells: pd.DataFrame) -> None:
    for axis in page.axes:
        marks.name_x(page, axis, list(cells.columns), show=page.is_bottom(axis))
        marks.name_y(axis, list(cells.index), show=page.is_left(axis))
