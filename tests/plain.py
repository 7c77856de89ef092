"""Slow, obvious versions of what the library does, written from the paper, to compare with."""

import math

import torch

RULES = {
    "copy": lambda items: list(items),
    "reverse": lambda items: list(reversed(items)),
    "group_shape": lambda items: sorted(items, key=lambda item: item[0]),
    "group_color": lambda items: sorted(items, key=lambda item: item[1]),
    "sort_shape": lambda items: sorted(items, key=lambda item: (item[0], item[1], item[2])),
    "sort_color": lambda items: sorted(items, key=lambda item: (item[1], item[0], item[2])),
}


def n_special(suite):
    """Padding, the task tokens and EOS."""
    return 2 + len(suite.tasks) * suite.task_tokens


def unpack(suite, token):
    """An item's token as (feature values..., label)."""
    rest, label = divmod(token - n_special(suite), suite.n_labels)
    values = []
    for feature in reversed(suite.features):
        rest, value = divmod(rest, len(feature.values))
        values.insert(0, value)
    return (*values, label)


def pack(suite, item):
    number = 0
    for feature, value in zip(suite.features, item, strict=False):
        number = number * len(feature.values) + value
    return n_special(suite) + number * suite.n_labels + item[-1]


def real(row):
    return [token for token in row.tolist() if token]


def fields(suite, logits):
    sizes = [len(feature.values) for feature in suite.features]
    return logits.split([*sizes, suite.n_labels, n_special(suite)], dim=-1)


def logits(model, row):
    """One unpadded row, a head at a time."""
    suite, rows = model.suite, []
    for token in row:
        if token < n_special(suite):
            rows.append(model.embed.W_task[token - 1] + model.embed.b_task)
            continue
        *values, label = unpack(suite, token)
        hot = [torch.eye(len(f.values))[v] for f, v in zip(suite.features, values, strict=True)]
        item = torch.cat(hot) @ model.embed.W_item + model.embed.b_item
        rows.append(item + model.pos_embed.W_pos[label] + model.pos_embed.b_pos)
    x = torch.stack(rows)

    def norm(x, ln):
        spread = (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        return (x - x.mean(-1, keepdim=True)) / spread * ln.w + ln.b

    for block in model.blocks:
        heads = []
        for W_Q, W_K, W_V in zip(block.attn.W_Q, block.attn.W_K, block.attn.W_V, strict=True):
            q = x @ W_Q
            if model.architecture.length_scaling:
                q = q * torch.tensor([[math.log(2 + i) / math.log(32)] for i in range(len(x))])
            scores = q @ (x @ W_K).T / math.sqrt(W_Q.shape[1])
            heads.append((scores + torch.ones_like(scores).tril().log()).softmax(-1) @ x @ W_V)
        x = norm(x + torch.cat(heads, dim=-1), block.ln1)
        mlp = block.mlp
        x = norm(x + (x @ mlp.W_in + mlp.b_in).relu() @ mlp.W_out + mlp.b_out, block.ln2)
    return x @ model.W_U + model.b_U


def decode(model, row, mode):
    """The answer to one row, and the logits behind each token, with no cache."""
    suite, half = model.suite, len(row) // 2
    eos, seen, answer, history = n_special(suite) - 1, row[:half], [], []
    for true in row[half:]:
        with torch.no_grad():
            history.append(model(torch.tensor(seen))[0, -1])
        *item, kind = (int(field.argmax()) for field in fields(suite, history[-1]))
        if mode == "free":
            token = pack(suite, item) if kind == eos else kind + 1
        else:
            token = pack(suite, item) if true > eos else true
        answer.append(token)
        seen = [*seen, true if mode == "teacher" else token]
        if token == eos:
            break
    return answer, history


def scores(model, row, mode):
    suite, truth = model.suite, row[len(row) // 2 :]
    answer, history = decode(model, row, mode)
    eos, features, labels = n_special(suite) - 1, [], []
    for place, true in enumerate(truth):
        if true > eos:
            own = answer[place] if place < len(answer) else 0
            pairs = zip(unpack(suite, own), unpack(suite, true), strict=True)
            *right, label = [own > eos and a == b for a, b in pairs]
            features.append(sum(right) / len(right))
            labels.append(label)
    reached, kinds = len(history) == len(truth), fields(suite, history[-1])[-1]
    paper_eos = reached and int(kinds[:-1].argmax()) == eos - 1
    return {
        "item_accuracy": sum(features) / len(features),
        "label_accuracy": sum(labels) / len(labels),
        "exact": answer == truth,
        "items_exact": all(share == 1 for share in features),
        "items_95": sum(features) / len(features) > 0.9499,
        "eos_accuracy": reached and int(kinds.argmax()) == eos - 1,
    } | ({"eos_accuracy_paper": paper_eos} if model.suite.task_tokens else {})
