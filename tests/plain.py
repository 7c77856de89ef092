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


def answer(suite, task, items):
    """The input positions that a task of sort keys wants, for items as tuples of values."""
    rows = [
        dict(zip(suite.feature_names, item, strict=False), position=place)
        for place, item in enumerate(items)
    ]
    for key in reversed(task.keys):
        sign = -1 if key[0] == "-" else 1
        rows.sort(key=lambda row: sign * row[key.lstrip("-")])
    names = {feature.name: feature.values for feature in suite.features}
    rows = [row for row in rows if all(names[f][row[f]] in values for f, values in task.where)]
    if task.distinct:
        features, firsts = [task.distinct] if isinstance(task.distinct, str) else task.distinct, {}
        for row in rows:
            firsts.setdefault(tuple(row[feature] for feature in features), row)
        rows = list(firsts.values())
    return [row["position"] for row in rows[: task.first]]


def prompt_size(suite, row):
    return row.index(n_special(suite) - 1) + 1


def n_special(suite):
    """Padding, the task tokens and EOS."""
    return 2 + len(suite.tasks) * suite.task_tokens


def n_labels(suite):
    return 1 if suite.labels == "none" else suite.n_labels


def unpack(suite, token):
    """An item's token as (feature values..., label)."""
    rest, label = divmod(token - n_special(suite), n_labels(suite))
    values = []
    for feature in reversed(suite.features):
        rest, value = divmod(rest, len(feature.values))
        values.insert(0, value)
    return (*values, label)


def pack(suite, item):
    number = 0
    for feature, value in zip(suite.features, item, strict=False):
        number = number * len(feature.values) + value
    return n_special(suite) + number * n_labels(suite) + item[-1]


def real(row):
    return [token for token in row.tolist() if token]


def fields(suite, logits):
    sizes = [len(feature.values) for feature in suite.features]
    return logits.split([*sizes, n_labels(suite), n_special(suite)], dim=-1)


def waves(suite, label):
    slow = [math.pi / suite.n_labels * (suite.n_labels / 16) ** (k / 3) for k in range(3)]
    odd = [math.pi / 32 * k for k in range(1, 32, 2)]
    angles = [label * frequency for frequency in slow + odd]
    return torch.tensor([*map(math.sin, angles), *map(math.cos, angles)])


def label_embedding(model, label):
    if model.architecture.encoding in ("none", "rope", "alibi"):
        return 0
    if model.architecture.label_basis == "fourier":
        return waves(model.suite, label) @ model.pos_embed.W_waves + model.pos_embed.b_pos
    return model.pos_embed.W_pos[label] + model.pos_embed.b_pos


def unembed(model, x):
    if model.architecture.label_basis != "fourier":
        return x @ model.W_U + model.b_U
    suite, read = model.suite, x @ model.unembed.W_read + model.unembed.b_read
    start = sum(len(feature.values) for feature in suite.features)
    labels = [read[:, start : start + 38] @ waves(suite, label) for label in range(suite.n_labels)]
    return torch.cat([read[:, :start], torch.stack(labels, 1), read[:, start + 38 :]], 1)


def rope(x):
    """Each pair of dimensions as a complex number, turned by an angle that grows with position."""
    half = x.shape[1] // 2
    angles = torch.tensor([[i * 1e4 ** (-k / half) for k in range(half)] for i in range(len(x))])
    turned = torch.complex(x[:, :half], x[:, half:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], 1)


def gap_features(query_label, key_label):
    if key_label is None:
        return [0.0] * 7
    gap = key_label - (-1 if query_label is None else query_label)
    if gap > 0:
        return [1, 0, 0, math.log(gap), 0, gap / 64, 0]
    if gap < 0:
        return [0, 1, 0, 0, math.log(-gap), 0, -gap / 64]
    return [0, 0, 1, 0, 0, 0, 0]


def head_output(architecture, attn, head, inputs, labels):
    """What one head adds to the stream, from the inputs of its query, its key and its value."""
    q, k, v = (x @ W[head] for x, W in zip(inputs, (attn.W_Q, attn.W_K, attn.W_V), strict=True))
    places = torch.arange(len(q))
    if architecture.encoding == "rope":
        q, k = rope(q), rope(k)
    scores = q @ k.T / math.sqrt(q.shape[1])
    if architecture.label_gaps:
        features = torch.tensor([[gap_features(a, b) for b in labels] for a in labels])
        weights = inputs[0] @ attn.W_gap[head] / 2
        scores = 2 * scores + (features * weights[:, None]).sum(-1)
    if architecture.length_scaling:
        scores = scores * torch.tensor([[math.log(2 + i, 32)] for i in range(len(q))])
    if architecture.encoding == "alibi":
        scores = scores - (places[:, None] - places) / 256 ** ((head + 1) / len(attn.W_Q))
    z = (scores + torch.ones_like(scores).tril().log()).softmax(-1) @ v
    if architecture.output_projection:
        return z @ attn.W_O[head]
    return torch.cat([z if other == head else 0 * z for other in range(len(attn.W_Q))], dim=-1)


def attention(architecture, attn, x, patched_queries, labels):
    return sum(
        head_output(architecture, attn, head, [patched_queries.get(head, x), x, x], labels)
        for head in range(len(attn.W_Q))
    )


def norm(x, ln):
    spread = (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
    return (x - x.mean(-1, keepdim=True)) / spread * ln.w + ln.b


def embedding(model, row):
    suite, rows = model.suite, []
    for token in row:
        if token < n_special(suite):
            rows.append(model.embed.W_task[token - 1] + model.embed.b_task)
            continue
        *values, label = unpack(suite, token)
        hot = [torch.eye(len(f.values))[v] for f, v in zip(suite.features, values, strict=True)]
        item = torch.cat(hot) @ model.embed.W_item + model.embed.b_item
        rows.append(item + label_embedding(model, label))
    return torch.stack(rows)


def labels_of(suite, row):
    return [unpack(suite, token)[-1] if token >= n_special(suite) else None for token in row]


def logits(model, row, query_streams=None):
    """One unpadded row, a head at a time. `query_streams[layer][head]` feeds that head's query."""
    x, labels = embedding(model, row), labels_of(model.suite, row)
    architecture = model.architecture
    pre, post = architecture.norm == "pre", architecture.norm == "post"
    for layer, block in enumerate(model.blocks):
        streams = (query_streams or {}).get(layer, {})
        queries = {head: norm(y, block.ln1) if pre else y for head, y in streams.items()}
        read = norm(x, block.ln1) if pre else x
        x = x + attention(architecture, block.attn, read, queries, labels)
        x = norm(x, block.ln1) if post else x
        if architecture.d_mlp:
            mlp, read = block.mlp, norm(x, block.ln2) if pre else x
            x = x + (read @ mlp.W_in + mlp.b_in).relu() @ mlp.W_out + mlp.b_out
            x = norm(x, block.ln2) if post else x
    return unembed(model, norm(x, model.ln_final) if pre else x)


def edge_pass(model, row, source=None, weights=None):
    """The logits and each sender's output, when every receiver has a stream of its own.

    `source` is the senders' outputs on another row, and `weights` says by edge how much of those.
    """
    architecture, labels = model.architecture, labels_of(model.suite, row)
    outputs, stages = {"embed": embedding(model, row)}, [(["embed"], None)]

    def stream(receiver, own_norm):
        x = 0
        for senders, ln in stages:
            for sender in senders:
                weight = (weights or {}).get(f"{sender}->{receiver}", 0)
                x = x + (1 - weight) * outputs[sender] + weight * (source or outputs)[sender]
            x = norm(x, ln) if architecture.norm == "post" and ln else x
        return norm(x, own_norm) if architecture.norm == "pre" else x

    for layer, block in enumerate(model.blocks):
        ln1, ln2 = getattr(block, "ln1", None), getattr(block, "ln2", None)
        names = [f"L{layer}H{head}" for head in range(len(block.attn.W_Q))]
        for head, name in enumerate(names):
            inputs = [stream(f"{name}.{part}", ln1) for part in "qkv"]
            outputs[name] = head_output(architecture, block.attn, head, inputs, labels)
        stages.append((names, ln1))
        if architecture.d_mlp:
            mlp, name = block.mlp, f"L{layer}MLP"
            x = stream(name, ln2)
            if hasattr(mlp, "plainly"):  # a test's own MLP
                outputs[name] = mlp.plainly(x)
            else:
                outputs[name] = (x @ mlp.W_in + mlp.b_in).relu() @ mlp.W_out + mlp.b_out
            stages.append(([name], ln2))
    return unembed(model, stream("logits", getattr(model, "ln_final", None))), outputs


def decode(model, row, mode):
    """The answer to one row, and the logits behind each token, with no cache."""
    suite, half = model.suite, prompt_size(model.suite, row)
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
    suite, truth = model.suite, row[prompt_size(model.suite, row) :]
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
    exact = answer == truth
    if suite.tasks[row[0] - 1 if suite.task_tokens else 0].selects:
        said = [int(fields(suite, logits)[-1].argmax()) for logits in history[suite.task_tokens :]]
        exact = exact and said == [eos] * len(features) + [eos - 1]
    return {
        "item_accuracy": sum(features) / len(features) if features else math.nan,
        "label_accuracy": sum(labels) / len(labels) if features else math.nan,
        "exact": exact,
        "items_exact": all(share == 1 for share in features) if features else math.nan,
        "items_95": sum(features) / len(features) > 0.9499 if features else math.nan,
        "eos_accuracy": reached and int(kinds.argmax()) == eos - 1,
    } | ({"eos_accuracy_paper": paper_eos} if model.suite.task_tokens else {})
