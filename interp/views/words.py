"""Words for the library's own names. Any other name is the user's, and stays as it was typed."""

import re
from collections.abc import Mapping

from interp.tasks.relations import RELATIONS

_METRICS = {
    "eos_accuracy": "EOS accuracy",
    "eos_accuracy_paper": "EOS accuracy, as in the paper",
    "items_exact": "answers with all items right",
    "items_95": "answers at least 95% right",
    "exact": "exact answers",
    "log_prob": "log probability",
    "base_accuracy": "accuracy on the base answer",
    "source_accuracy": "accuracy on the source answer",
    "base_log_prob": "log probability of the base answer",
    "source_log_prob": "log probability of the source answer",
    "log_prob_diff": "log probability difference",
    "cosine": "cosine similarity",
    "r2": "R²",
    "code_length": "code length, bits a row",
    "roc_auc": "ROC AUC",
    "roc_auc_ovr": "ROC AUC, one against the rest",
}
_VALUES: dict[str, Mapping[str, str]] = {
    "mode": {"teacher": "teacher forcing", "free": "free rollout"},
    "method": {"integrated": "integrated gradient"},
    "intervention": {"none": "no intervention"},
    "role": {
        "input": "input items",
        "output": "output items",
        "predicting": "predicting positions",
        "task": "task tokens",
        "eos": "EOS",
    },
}
_COLUMNS = {"pos": "position", "site": "", "shared": "", "metric": "", "mode": ""}

_HOOKS = {
    "embed": "token embedding",
    "pos_embed": "label or position embedding",
    "resid_pre": "before layer {}",
    "resid_mid": "after layer {} attention",
    "resid_post": "after layer {}",
    "attn_in": "layer {} attention input",
    "attn_out": "layer {} attention output",
    "mlp_in": "layer {} MLP input",
    "mlp_out": "layer {} MLP output",
    "attn.q": "layer {} queries",
    "attn.k": "layer {} keys",
    "attn.v": "layer {} values",
    "attn.z": "layer {} heads",
    "attn.result": "layer {} head outputs",
    "attn.pattern": "layer {} attention pattern",
    "attn.attn_scores": "layer {} attention scores",
    "mlp.pre": "layer {} neuron inputs",
    "mlp.post": "layer {} neurons",
    "ln_final.normalized": "final norm",
    "ln1.normalized": "layer {} first norm",
    "ln2.normalized": "layer {} second norm",
}
_HEAD_INPUTS = {"q": "query", "k": "key", "v": "value"}


def column(name: object) -> str:
    """What to call an axis or a legend. Nothing, where the values speak for themselves."""
    return _COLUMNS.get(str(name), _metric(str(name)))


def value(column: object, value: object) -> str:
    """What to call one of a column's values.

    Examples:
        >>> value("site", "blocks.0.hook_resid_post"), value("task", "sort_shape")
        ('after layer 0', 'sort_shape')
    """
    text = str(value)
    match column:
        case "metric":
            return _metric(text)
        case "site":
            return site(text)
        case "component":
            return {"embed": "item embedding", "pos_embed": "label embedding"}.get(text, site(text))
        case "relation":
            return _relation(text)
        case "key_segment":
            return f"keys in the {text}"
        case "train_task":
            return f"trained on {text}"
        case "recipe":
            return f"{text} recipe"
        case "shared" if isinstance(value, str):
            return "any two items" if text == "item" else f"same {text}"
        case "seed" | "layer":
            return f"{column} {text}"
    return _VALUES.get(str(column), {}).get(text, text)


def site(name: str) -> str:
    if head := re.fullmatch(r"(L\d+H\d+)\.([qkv])", name):
        return f"{head[1]} {_HEAD_INPUTS[head[2]]}"
    hook = re.fullmatch(r"(?:blocks\.(\d+)\.)?(\w+\.)?hook_(\w+)(, .*)?", name)
    if hook is None:
        return name
    layer, module, point, remark = hook.groups("")
    wording = _HOOKS.get(module + point)
    if wording is None or bool(layer) != ("{}" in wording):
        return name
    return wording.format(layer) + remark


def _metric(name: str) -> str:
    """`evaluate` has an accuracy for each of a suite's features, whatever they are called."""
    return _METRICS.get(name, re.sub(r"_accuracy$", " accuracy", name))


def _relation(name: str) -> str:
    if name not in RELATIONS and (name == "first_step" or name.startswith("later_")):
        return name.replace("_", " ", 1)
    module = getattr(RELATIONS[name].test, "__module__", "") if name in RELATIONS else ""
    if not module.startswith("interp."):
        return name
    return "EOS" if name == "eos" else name.replace("_", " ")
