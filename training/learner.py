"""One step of training: the loss, its gradients and the update."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp import Batch, Transformer
from interp.allocator import reuse_freed_memory
from interp.errors import InputError
from interp.model.blueprint import is_overridden
from interp.model.loss import is_scored, loss_weights, token_losses
from interp.model.running.routes import (
    Route,
    answer_logits,
    answer_stream,
    choose_route,
    forward_logits,
)
from interp.runs.checkpoints import with_prefix
from training.authors import AuthorsObjective
from training.optimizers import make_optimizers
from training.recipes import Recipe

_STOCK_LOSS = Transformer.loss_fn


class Learner:
    """A model and its optimizer."""

    def __init__(self, model: Transformer, recipe: Recipe, precision: str) -> None:
        self.model, self.recipe, self.precision = model, recipe, precision
        self.route = choose_route(model, "score")
        if _has_own_loss(model) and recipe.special_token_weight != 1:
            raise InputError(
                "This model has its own loss_fn, which the recipe's special_token_weight cannot "
                "reach. Set special_token_weight = 1."
            )
        reuse_freed_memory()
        self.weights = dict(model.named_parameters())
        self.optimizers = make_optimizers(self.weights.values(), recipe)

    def backward(self, batch: Batch, replayed: Batch | None = None) -> float:
        """Compute clipped gradients. The loss that is returned is NaN if they are not finite."""
        for weight in self.weights.values():
            weight.grad = None
        if not self.route.chunked:  # the stock layers are the same in both modes
            self.model.train()
        device = torch.device(self.model.cfg.device).type
        with torch.autocast(device, torch.bfloat16, enabled=self.precision == "bfloat16"):
            loss = self._loss(batch)
            if replayed is not None:
                loss = loss + self.recipe.own_share * (self._loss(replayed) - loss)
        if self.model.training:
            self.model.eval()  # for whatever scores it between steps
        self._differentiate(loss)
        limit = self.recipe.clip_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), limit)
        return loss.item() if (norm + loss).isfinite() else torch.nan

    def gradient_norms(self) -> list[float]:
        """Of each weight that has a gradient, after `backward`."""
        gradients = (weight.grad for weight in self.weights.values())
        return [gradient.norm().item() for gradient in gradients if gradient is not None]

    def update(self, step: int) -> None:
        rate = self.recipe.learning_rate * self.recipe.rate_factor(step)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()

    def state(self) -> dict[str, Tensor]:
        """Weights as "model/NAME", and optimizer state as "optimizer/NAME/KEY"."""
        state = {f"model/{name}": weight for name, weight in self.model.state_dict().items()}
        for name, weight in self.weights.items():
            for key, value in self._optimizer_state(weight).items():
                state[f"optimizer/{name}/{key}"] = value
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.model.load_state_dict(with_prefix("model/", state))
        for name, weight in self.weights.items():
            moments = self._optimizer_state(weight)
            moments.clear()
            for key, value in with_prefix(f"optimizer/{name}/", state).items():
                moments[key] = value.to(weight.device, copy=True)

    def _optimizer_state(self, weight: Tensor) -> dict[str, Tensor]:
        for_matrices, for_vectors = self.optimizers
        return (for_matrices if weight.ndim > 1 else for_vectors).state[weight]

    def _loss(self, batch: Batch) -> Float[Tensor, ""]:
        return training_loss(self.model, batch, self.recipe.special_token_weight, self.route)

    def _differentiate(self, loss: Float[Tensor, ""]) -> None:
        loss.backward()


class AuthorsLearner(Learner):
    """Also trains the weights that the authors' model has and ours lacks. It redraws embeddings."""

    def __init__(self, model: Transformer, recipe: Recipe, precision: str, seed: int) -> None:
        super().__init__(model, recipe, precision)
        self.objective = AuthorsObjective(model, seed)
        self.weights |= dict(self.objective.named_parameters("authors"))
        self.optimizers = make_optimizers(self.weights.values(), recipe)

    def update(self, step: int) -> None:
        super().update(step)
        self.objective.fold_into(self.model)

    def state(self) -> dict[str, Tensor]:
        return super().state() | self.objective.state_dict(prefix="authors/")

    def restore(self, state: dict[str, Tensor]) -> None:
        super().restore(state)
        self.objective.load_state_dict(with_prefix("authors/", state))

    def _loss(self, batch: Batch) -> Float[Tensor, ""]:
        tokens = batch.tokens[_by_shape(batch)].to(self.model.cfg.device)
        stream = answer_stream(self.model, self.route, tokens)
        authors_loss, readout_loss = self.objective.loss(self.model, stream, tokens)
        return authors_loss + readout_loss

    def _differentiate(self, loss: Float[Tensor, ""]) -> None:
        loss.backward()
        self.objective.unfold_gradients(self.model)


def make_learner(model: Transformer, recipe: Recipe, precision: str, seed: int) -> Learner:
    if recipe.objective == "authors":
        return AuthorsLearner(model, recipe, precision, seed)
    return Learner(model, recipe, precision)


def training_loss(
    model: Transformer, batch: Batch, special: float = 1.0, route: Route | None = None
) -> Float[Tensor, ""]:
    """The next-token loss of `model(batch.tokens)`. `route` saves choosing one at every step."""
    route = route or choose_route(model, "score")
    vocab, tokens = model.suite.vocab, batch.tokens.to(model.cfg.device)
    if _has_own_loss(model):
        return model.loss_fn(forward_logits(model, tokens), tokens)
    if route.packed:
        tokens = tokens[_by_shape(batch)]
    scored = is_scored(vocab, tokens)
    losses = token_losses(vocab, answer_logits(model, route, tokens).float(), tokens[:, 1:][scored])
    return (losses * loss_weights(vocab, tokens, special)[scored]).sum()


def _by_shape(batch: Batch) -> Int[np.ndarray, " row"]:
    """The packed pass runs neighbours together if their prompts and answers are equally long."""
    return np.lexsort([batch.answer_lengths, batch.lengths])


def _has_own_loss(model: Transformer) -> bool:
    return is_overridden(model, "loss_fn", _STOCK_LOSS)


def choose_precision(precision: str, device: torch.device) -> str:
    """Emulated bfloat16 is far slower than float32, so "auto" takes it only where it is native."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"
