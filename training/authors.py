"""Training as in the authors' released code: their embeddings, output heads and loss.

Their item vector and their label vector each begin with a *special* unit for every task and one for
EOS, and each has a linear map in and a linear map out. All but those units is in our model already.
So the special units are trained beside the model and folded into it, and what is stored is an
ordinary model. docs/reproduction.md lists where this still departs from their code.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from interp import Transformer
from interp.model.loss import is_scored, loss_weights
from interp.model.parameters import linear_init
from interp.seeds import torch_stream

_ITEM, _LABEL = 0, 1


class AuthorsObjective(nn.Module):
    """The weights of the special units, first for the item vector and then for the label vector."""

    def __init__(self, model: Transformer, seed: int) -> None:
        """Draw these weights, and redraw the model's embeddings with the authors' fan-ins."""
        super().__init__()
        self.vocab, d_model = model.suite.vocab, model.cfg.d_model
        n_special = len(model.suite.tasks) + 1
        rng = torch_stream(seed, "authors")

        self.W_special = nn.ParameterList()
        for weight, bias in _trained_input_maps(model):
            fan_in = n_special + len(weight)
            self.W_special.append(linear_init(rng, fan_in, n_special, d_model))
            for part in (weight, bias):
                part.detach().copy_(linear_init(rng, fan_in, *part.shape).detach())
        self.W_out = linear_init(rng, d_model, d_model, 2 * n_special)
        self.b_out = linear_init(rng, d_model, 2 * n_special)
        self.to(model.cfg.device)
        self.fold_into(model)

    @torch.no_grad()
    def fold_into(self, model: Transformer) -> None:
        """Set the model's embedding of task tokens and EOS, which has no freedom of its own."""
        weight, bias = self._folded(model)
        model.embed.W_task.copy_(weight)
        model.embed.b_task.copy_(bias)

    def unfold_gradients(self, model: Transformer) -> None:
        """Pass the gradient of that embedding on to the weights that it is the sum of."""
        weight, bias = model.embed.W_task, model.embed.b_task
        torch.autograd.backward(self._folded(model), [weight.grad, bias.grad])
        weight.grad = bias.grad = None

    def loss(
        self,
        model: Transformer,
        stream: Float[Tensor, "scored d_model"],
        tokens: Int[Tensor, "batch pos"],
    ) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
        """The authors' loss, and that of the kind readout, which their model lacks.

        The readout is fitted on detached activations, so it has no effect on the rest.
        """
        vocab, scored = self.vocab, is_scored(self.vocab, tokens)
        targets, weights = tokens[:, 1:][scored], loss_weights(vocab, tokens)[scored]
        kinds = vocab.decode(targets)[:, -1]
        logits = model.unembed(stream).float()
        special = F.linear(stream, self.W_out.T, self.b_out).float().unflatten(1, (2, -1))

        # Where an item is due, its values are learned and the special units are pushed to zero.
        log_probs = vocab.log_probs(logits, targets)
        features, label = -log_probs[:, :-2].mean(-1), -log_probs[:, -2]
        at_item = features + label + special.square().mean(-1).sum(-1)

        # Elsewhere it is the other way round. A model with no task token still has a task unit.
        unit = kinds.clamp(max=vocab.eos_kind) + special.shape[-1] - vocab.item_kind
        labels = vocab.fields["label"]
        in_item_head = _special_loss(special[:, _ITEM], unit, logits[:, : labels.start])
        in_label_head = _special_loss(special[:, _LABEL], unit, logits[:, labels])
        at_special = in_item_head + torch.where(kinds == vocab.eos_kind, in_label_head, 0.0)

        losses = torch.where(kinds == vocab.item_kind, at_item, at_special)
        kind_logits = model.unembed(stream.detach())[:, vocab.fields["kind"]].float()
        kind_losses = F.cross_entropy(kind_logits, kinds, reduction="none")
        return (losses * weights).sum(), (kind_losses * weights).sum()

    def _folded(
        self, model: Transformer
    ) -> tuple[Float[Tensor, "special d_model"], Float[Tensor, " d_model"]]:
        """A task token or EOS sets its unit in both vectors, so it gets the sum of both maps."""
        weight = torch.stack(list(self.W_special)).sum(0)
        bias = torch.stack([bias for _, bias in _trained_input_maps(model)]).sum(0)
        return weight[-self.vocab.item_kind :], bias


def _trained_input_maps(model: Transformer) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """The weight and bias for item vectors, and for label vectors if the model learns theirs."""
    maps = [(model.embed.W_item, model.embed.b_item)]
    if model.architecture.encoding in ("label", "learnable"):
        weight, bias = model.pos_embed.parameters()
        maps.append((weight, bias))
    return maps


def _special_loss(
    special: Float[Tensor, "scored special"],
    unit: Int[Tensor, " scored"],
    others: Float[Tensor, "scored other"],
) -> Float[Tensor, " scored"]:
    return F.cross_entropy(special, unit, reduction="none") + others.square().mean(-1)
