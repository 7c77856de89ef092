"""What the model did at a step: its prediction, its attention, and each part's contribution."""

from collections.abc import Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analyses.causal.attribution import direct_hooks, direct_logits
from interp.analyses.explain.one_row import (
    Logits,
    RowRunner,
    has_stock_code,
    score_prediction,
    token_name,
)
from interp.analyses.explain.repairs import Step, step_positions
from interp.evaluation.scores import item_fields
from interp.model.sites import Site, components
from interp.model.transformer import Transformer
from interp.tasks import NA, Batch


def score_steps(model: Transformer, row: Batch, logits: Float[Tensor, "pos d_out"]) -> pd.DataFrame:
    tokens, positions = row.tokens[0].tolist(), step_positions(row)
    lines = [
        {"step": step, "wanted": token_name(model, tokens[pos + 1])}
        | score_prediction(model, logits[pos], tokens[pos + 1])
        for step, pos in positions.items()
    ]
    return pd.DataFrame(lines, index=list(positions))


def compare_fields(model: Transformer, step: Step, logits: Logits) -> pd.DataFrame:
    vocab, lines = model.suite.vocab, []
    wanted_values = vocab.decode(torch.tensor(step.wanted_token)).tolist()
    compared = [*item_fields(model), "kind"]
    for field, wanted in zip(vocab.fields, wanted_values, strict=True):
        if field not in compared or wanted == NA:
            continue
        scores = logits[vocab.fields[field]]
        names = [value for _, value in vocab.unit_names[vocab.fields[field]]]
        predicted = int(scores.argmax())
        others = [value for value in range(len(scores)) if value != wanted]
        rival = others[int(scores[others].argmax())] if others else wanted
        lines.append(
            {
                "field": field,
                "wanted": names[wanted],
                "predicted": names[predicted],
                "right": predicted == wanted,
                "probability": scores.softmax(0)[wanted].item(),
                "rival": names[rival],
                "margin": (scores[wanted] - scores[rival]).item(),
            }
        )
    return pd.DataFrame(lines)


def read_attention(runner: RowRunner, step: Step, sites: Sequence[Site]) -> pd.DataFrame:
    hooks = {site: f"blocks.{site.layer}.attn.hook_pattern" for site in sites}
    captured = runner.capture(hooks.values(), step)
    size = len(step.tokens)
    keys = runner.batch[step.row].meta.loc[: step.pos, ["pos", "role"]]
    keys["token"] = [token_name(runner.model, token) for token in step.tokens.tolist()]
    keys["is_wanted"] = keys["pos"] == step.wanted_key
    by_head = [
        keys.assign(head=site.name, attention=captured[hook][step.pos, site.head, :size].numpy())
        for site, hook in hooks.items()
    ]
    return pd.concat(by_head, ignore_index=True)[["head", *keys.columns, "attention"]]


def attribute_margins(runner: RowRunner, step: Step, fields: pd.DataFrame) -> pd.DataFrame:
    """Direct logit attribution of each field's margin. Changed code may not add up."""
    model = runner.model
    columns = ["component", "field", "margin"]
    if not has_stock_code(model):
        return pd.DataFrame(columns=columns)
    by_part = direct_logits(model, runner.capture(direct_hooks(model), step))
    written = {name: by_part[name][step.pos] for name in components(model)}
    units = model.suite.vocab.unit_names

    lines = []
    for line in fields.itertuples():
        wanted, rival = (units.index((line.field, value)) for value in (line.wanted, line.rival))
        parts = {name: (logits[wanted] - logits[rival]).item() for name, logits in written.items()}
        parts["other"] = line.margin - sum(parts.values())
        lines += [(name, line.field, margin) for name, margin in parts.items()]
    return pd.DataFrame(lines, columns=columns)
