import pytest
import torch
import torch.nn.functional as F

import interp
import training
from interp.model.loss import is_scored
from training.data import training_batches
from training.learner import make_learner


def small(name, **recipe):
    config = training.preset(name)
    recipe = {"name": "authors", "steps": 6, "dataset_size": 40, "batch_size": 12} | recipe
    recipe |= {"evaluations": 2, "validation_rows": 6, "precision": "float32"}
    architecture = config.architecture.replace(d_model=16, d_mlp=8)
    return config.replace(architecture=architecture, recipe=recipe, test_rows=6, decoded_rows=6)


def learner_of(config):
    model = interp.Transformer(*config.built, config.seed)
    return make_learner(model, config.recipe, "float32", config.seed)


class TheirModel(torch.nn.Module):
    """Four linear maps around our blocks, over vectors that begin with the special units."""

    def __init__(self, learner):
        super().__init__()
        model, extra = learner.model.copy(), learner.objective
        self.blocks, self.suite = model.blocks, model.suite
        self.n_special = n = len(model.suite.tasks) + 1
        W_U, b_U = model.unembed.W_U.T, model.unembed.b_U
        W_out, b_out = extra.W_out.T, extra.b_out
        self.item_in = linear([extra.W_special[0], model.embed.W_item], model.embed.b_item)
        self.label_in = linear([extra.W_special[1], model.pos_embed.W_pos], model.pos_embed.b_pos)
        self.item_out = linear(torch.cat([W_out[:n], W_U[:15]]), torch.cat([b_out[:n], b_U[:15]]))
        self.label_out = linear(
            torch.cat([W_out[n:], W_U[15:65]]), torch.cat([b_out[n:], b_U[15:65]])
        )

    def vectors(self, token):
        n, vocab = self.n_special, self.suite.vocab
        item, label = torch.zeros(n + 15), torch.zeros(n + 50)
        if token >= vocab.first_item:
            *features, label_value, _ = vocab.decode(torch.tensor(token)).tolist()
            for index, value in enumerate(features):
                item[n + 5 * index + value] = 1
            label[n + label_value] = 1
        else:
            unit = n - 1 if token == vocab.eos else token - 1
            item[unit] = label[unit] = 1
        return item, label

    def row_loss(self, row):
        n, eos = self.n_special, self.suite.vocab.eos
        items, labels = map(torch.stack, zip(*map(self.vectors, row), strict=True))
        stream = (self.item_in(items) + self.label_in(labels))[None]
        for block in self.blocks:
            stream = block(stream)
        item_logits, label_logits = self.item_out(stream[0]), self.label_out(stream[0])

        at_items, at_special = [], 0
        for pos in range(row.index(eos), len(row) - 1):
            heads = [(item_logits[pos], items[pos + 1]), (label_logits[pos], labels[pos + 1])]
            if row[pos + 1] > eos:
                logits, wanted = (each[n:].view(3, 5) for each in heads[0])
                loss = F.cross_entropy(logits, wanted.argmax(1))
                loss += F.cross_entropy(label_logits[pos, n:], labels[pos + 1, n:].argmax())
                at_items.append(loss + sum((logits[:n] ** 2).mean() for logits, _ in heads))
                continue
            for logits, wanted in heads if row[pos + 1] == eos else heads[:1]:
                at_special += F.cross_entropy(logits[:n], wanted.argmax())
                at_special += (logits[n:] ** 2).mean()
        return sum(at_items) / len(at_items) + at_special

    def loss(self, batch):
        rows = [row[row != 0].tolist() for row in batch.tokens]
        return sum(map(self.row_loss, rows)) / len(rows)


def linear(weight, bias):
    weight = torch.cat(weight).T if isinstance(weight, list) else weight
    layer = torch.nn.utils.skip_init(torch.nn.Linear, *reversed(weight.shape))
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


@pytest.mark.parametrize("name", ["sort", "sort-learnable", "six-task"])
def test_steps_match_a_plain_version_of_their_model(name):
    config = small(name, learning_rate=1e-2)
    learner = learner_of(config)
    model, theirs = learner.model, TheirModel(learner)
    adam = torch.optim.Adam(theirs.parameters(), 1e-2)
    batches = training_batches(config, model.suite)
    for step in range(4):
        batch = batches(step)
        tokens, expected = batch.tokens, theirs.loss(batch)
        stream = model(tokens, stop_at_layer=2)[:, :-1]
        scored = is_scored(model.suite.vocab, tokens)
        loss, _ = learner.objective.loss(model, stream[scored], tokens)
        assert loss.item() == pytest.approx(expected.item(), rel=1e-4)

        adam.zero_grad()
        expected.backward()
        adam.step()
        learner.backward(batch)
        learner.update(step)


@pytest.mark.parametrize(("name", "fan_ins"), [("sort", (17, 52)), ("six-task", (22, 57))])
def test_embeddings_start_with_their_fan_ins(name, fan_ins):
    learner = learner_of(training.preset(name).replace(recipe="authors"))
    tables = [learner.model.embed.W_item, learner.model.pos_embed.W_pos]
    for table, special, fan_in in zip(tables, learner.objective.W_special, fan_ins, strict=True):
        assert table.abs().max().item() == pytest.approx(fan_in**-0.5, rel=0.005)
        assert special.abs().max().item() == pytest.approx(fan_in**-0.5, rel=0.03)


def test_the_kind_readout_gets_the_gradient_of_its_own_cross_entropy():
    config = small("six-task")
    learner = learner_of(config)
    model, vocab = learner.model, learner.model.suite.vocab
    batch = model.suite.sample(1, 3, task="copy")
    learner.backward(batch)

    kinds = vocab.decode(batch.tokens)[0, 5:, -1]  # the task, three items and EOS
    losses = F.cross_entropy(model(batch)[0, 4:-1, vocab.fields["kind"]], kinds, reduction="none")
    loss = losses[0] + losses[1:4].mean() + losses[4]
    (expected,) = torch.autograd.grad(loss, model.unembed.W_U)
    torch.testing.assert_close(model.unembed.W_U.grad[:, 65:], expected[:, 65:])


def test_every_epoch_has_the_same_batches():
    config = small("six-task", batch_size=32)
    batches = training_batches(config, config.suite)
    sizes = [len(batches(step)) for step in range(30)]
    epoch = next(step for step, size in enumerate(sizes) if size < 32) + 1
    read = [batches(step) for step in range(epoch)]
    pairs = [pair for batch in read for pair in zip(batch.sequence, batch.task, strict=True)]
    short = [index for index, length in enumerate(read[0].sequences.lengths) if length <= 25]
    assert sorted(pairs) == [(sequence, task) for sequence in short for task in range(6)]
    assert batches(epoch).tokens.equal(batches(0).tokens)


@pytest.mark.parametrize("name", ["six-task", "sort-sinusoidal"])
def test_a_resumed_run_ends_with_the_same_ordinary_model(name, tmp_path):
    config = small(name, keep="last")
    straight = training.train(config, progress=False)
    with pytest.raises(training.Paused):
        training.train(config, out=tmp_path, pause_after=0, progress=False)
    training.train(out=tmp_path, resume=True, progress=False)
    loaded = interp.load(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), straight.state_dict(), rtol=0, atol=0)


def test_a_model_of_the_users_is_refused_and_left_alone():
    config = small("sort")
    model = interp.Transformer(*config.built)
    before = model.embed.W_item.clone()
    with pytest.raises(interp.InputError, match="draws its own embeddings"):
        training.train(config, model=model)
    assert model.embed.W_item.equal(before)
