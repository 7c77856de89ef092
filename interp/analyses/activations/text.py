"""Collect a language model's activations, from a table of prompts."""

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from interp.analyses.activations.alignment import aligned
from interp.analyses.activations.baselines import EMBEDDING_SITE
from interp.analyses.activations.core import Activations
from interp.analyses.activations.groups import prefixes
from interp.analyses.activations.reading import check_size
from interp.digests import digest
from interp.errors import (
    InputError,
    check_choice,
    check_choices,
    check_type,
    is_collection,
)
from interp.evaluation.provenance import measured_on
from interp.limits import check_whole
from interp.model.hook_points import hook_tables
from interp.model.sites import is_attention_map, layer_of
from interp.model.transformer import Transformer
from interp.model.user_hooks import name_user_hooks

Position: TypeAlias = int | Sequence[int] | slice | str | pd.Series | None
# Where the hooks come from that a language model needs in order to run.
_OWN_HOOKS = ("transformers.", "accelerate.", "torch.nn.utils.", "transformer_lens.model_bridge.")


def collect_text(
    model: Any,
    prompts: pd.DataFrame,
    site: str | Sequence[str],
    position: Position = -1,
    *,
    group: str = "prompt",
    special_tokens: bool = True,
    prepend_bos: bool | None = None,
    batch_size: int = 16,
) -> Any:
    """Cache a hook's activations in any TransformerLens model, at chosen tokens of each prompt.

    The model runs in eval mode, under any hooks that it has. Only prompts of one length run
    together, so padding never touches a result. An encoder, such as BERT or T5's, gets its
    tokenizer's own tokens, and a decoder-only model those of `model.to_tokens`.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`, with its tokenizer.
        prompts: A table with a "text" column. Its other columns are what probes can decode.
        site: A hook's name, or a list of names to read in one pass. A hook with a head axis gives
            its heads side by side.
        position: A token's place, counted from 0 with any BOS token, or from the end if negative.
            Or a list or a slice of places, or None for every token. A Series, or the name of a
            column, gives each prompt a place of its own.
        group: The column whose rows a split keeps together. Prompts that are equal as far as the
            site has read stay together too.
        special_tokens: Keep those such as BOS among the chosen places. The model reads them anyway.
        prepend_bos: Passed to `model.to_tokens`, but not for an encoder. None is its default.
        batch_size: The most prompts in one pass.

    Returns:
        Activations whose `meta` is each token's line of `prompts`, with its `pos`, its `token` and,
        unless the table has one, a `prompt` number that equal texts share. One token a prompt keeps
        the table's index. The "embedding" baseline is the stream before the first layer,
        without your hooks. For a list of sites, a dict of such activations by site.

    Raises:
        InputError: For an unknown hook, an attention map, a prompt that is empty or too long, or a
            position outside its prompt.
    """
    sites: list[Any] = list(site) if is_collection(site) else [site]
    _check_arguments(model, prompts, sites)
    check_whole("batch_size", batch_size)
    if "prompt" not in prompts:
        prompts = prompts.assign(prompt=pd.factorize(prompts["text"], sort=True)[0])
    check_choice("column", group, [*prompts.columns, "pos", "token"])
    tokens = [_tokens(model, text, prepend_bos) for text in prompts["text"]]
    places = _places(prompts, position, [len(ids) for ids in tokens])
    if not special_tokens:
        places = [_not_special(model, ids, at) for ids, at in zip(tokens, places, strict=True)]
    if [] in places:
        text = prompts["text"].iloc[places.index([])]
        raise InputError(
            f"No token of the prompt {text[:40]!r} is at that position"
            f"{'' if special_tokens else ', but for special ones'}. Choose more, or drop it."
        )

    is_hooked = bool(_user_hooks(model))
    intervention = getattr(model, "intervention", name_user_hooks(model) if is_hooked else "none")
    embedding = [EMBEDDING_SITE] if EMBEDDING_SITE in model.hook_dict else []
    with _in_eval_mode(model):
        with _without_hooks(model) as plain:
            axes, reads_ahead = _try_sites(plain, tokens, [*sites, *embedding])
            unhooked = axes if intervention == "none" else {hook: axes[hook] for hook in embedding}
            values = _read_places(plain, tokens, places, unhooked, batch_size) if unhooked else {}
        baselines = {"embedding": values[EMBEDDING_SITE]} if embedding else {}
        if intervention != "none":
            values = _read_places(model, tokens, places, {at: axes[at] for at in sites}, batch_size)

    meta = _token_table(model, prompts, tokens, places)
    item = "item" if "item" in meta else "token"
    names = (
        measured_on(model) if isinstance(model, Transformer) else {"model": model.cfg.model_name}
    )
    names["sample"] = f"{len(prompts)} prompts ({digest(repr(prompts['text'].tolist()))})"
    collected = {}
    for name in sites:
        acts = Activations.from_arrays(
            values[name], meta, group, site=name, item=item, baselines=baselines
        )
        contexts = _seen(tokens, places, reads_ahead[name])
        collected[name] = replace(
            acts, intervention=intervention, measured_on=names, _contexts=contexts
        )
    return collected if is_collection(site) else collected[str(site)]


def _modules(model: Any) -> list[torch.nn.Module]:
    """A bridge keeps the model that it wraps outside its own modules."""
    wrapped = getattr(model, "original_model", model)
    return list(dict.fromkeys([*model.modules(), *wrapped.modules()]))


def _user_hooks(model: Any) -> list[tuple[dict[int, Any], int]]:
    """Each as the table that holds it, and its key there."""
    return [
        (table, key)
        for module in (None, *_modules(model))
        for table in hook_tables(module)
        for key, hook in table.items()
        if not str(getattr(hook, "__module__", "")).startswith(_OWN_HOOKS)
    ]


@contextmanager
def _without_hooks(model: Any) -> Iterator[Any]:
    """A language model is too large to copy, so its hooks are only made to do nothing."""
    with ExitStack() as stack:
        for table, key in _user_hooks(model):
            stack.callback(table.update, {key: table[key]})
            table[key] = lambda *_: None
        yield model.copy() if isinstance(model, Transformer) else model


@contextmanager
def _in_eval_mode(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for module in _modules(model):
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield


def _seen(tokens: list[Tensor], places: list[list[int]], reads_ahead: bool) -> np.ndarray:
    """For each chosen place, a hash of the tokens that the site has read there."""
    seen = []
    for ids, chosen in zip(tokens, places, strict=True):
        hashes = prefixes(ids[None].cpu().numpy())[0]
        seen.append(hashes[-1] + np.array(chosen, np.uint64) if reads_ahead else hashes[chosen])
    return np.concatenate(seen)


def _check_arguments(model: Any, prompts: pd.DataFrame, sites: list[Any]) -> None:
    if not all(hasattr(model, name) for name in ("run_with_cache", "hook_dict", "to_tokens")):
        raise InputError(
            f"Pass a TransformerLens model, not a {type(model).__name__}. Load one with "
            "TransformerBridge.boot_transformers, or use Activations.from_arrays."
        )
    check_type(prompts, pd.DataFrame, "the prompts as pd.DataFrame({'text': [...]})")
    check_choice("column", "text", prompts.columns)
    if prompts.empty or not all(isinstance(text, str) and text for text in prompts["text"]):
        raise InputError("Give one or more prompts, each with some text. Drop the empty ones.")
    if taken := sorted({"pos", "token"} & set(prompts.columns)):
        raise InputError(f"Rename the prompts' column {taken[0]!r}: the result uses that name.")
    for site in check_choices("site", sites, model.hook_dict):
        if is_attention_map(site):
            raise InputError(f"{site} has no fixed width. Choose another site.")


def _is_encoder_decoder(model: Any) -> bool:
    config = getattr(getattr(model, "original_model", None), "config", None)
    return getattr(config, "is_encoder_decoder", False)


def _tokens(model: Any, text: str, prepend_bos: bool | None) -> Int[Tensor, " pos"]:
    """`to_tokens` makes a prompt to go on from: it would move an encoder's </s> to the front."""
    if not _is_encoder_decoder(model) and getattr(model.cfg, "attention_dir", "causal") == "causal":
        tokens = model.to_tokens(text, prepend_bos=prepend_bos, truncate=False)[0]
    elif prepend_bos is None:
        tokens = torch.tensor(model.tokenizer(text)["input_ids"], device=model.cfg.device)
    else:
        raise InputError("An encoder reads its tokenizer's own tokens. Leave prepend_bos out.")
    most = getattr(model.cfg, "n_ctx", None)
    if most is not None and 0 < most < len(tokens):
        raise InputError(
            f"The prompt {text[:40]!r} has {len(tokens)} tokens, and the model reads {most}. "
            "Shorten it."
        )
    return tokens


def _places(prompts: pd.DataFrame, position: Position, lengths: list[int]) -> list[list[int]]:
    """Each prompt's chosen positions, counted from its start."""
    if position is None or isinstance(position, slice):
        return [list(range(length)[position or slice(None)]) for length in lengths]
    asked: list[list[Any]]
    if isinstance(position, str):
        check_choice("column of positions", position, prompts.columns)
        position = prompts[position]
    if isinstance(position, pd.Series):
        by_prompt = aligned(position.rename(None), prompts, "The column of positions")
        asked = [[place] for place in by_prompt.tolist()]
    else:
        asked = [np.ravel(np.array(position)).tolist()] * len(prompts)

    places = []
    for chosen, length, text in zip(asked, lengths, prompts["text"], strict=True):
        if not chosen or any(type(at) is bool or not isinstance(at, Integral) for at in chosen):
            raise InputError(f"A position is a whole number, or a list of them, not {chosen}.")
        if min(chosen) < -length or max(chosen) >= length:
            raise InputError(
                f"The prompt {text[:40]!r} has {length} tokens, so it lacks a position in "
                f"{chosen}. Choose another position, or drop the prompt."
            )
        places.append(list(dict.fromkeys(place % length for place in chosen)))
    return places


def _not_special(model: Any, ids: Tensor, places: list[int]) -> list[int]:
    is_ours = isinstance(model, Transformer)
    special = range(model.suite.vocab.first_item) if is_ours else model.tokenizer.all_special_ids
    return [place for place in places if int(ids[place]) not in special]


def _read_places(
    model: Any, tokens: list[Tensor], places: list[list[int]], axes: dict[str, int], batch_size: int
) -> dict[str, np.ndarray]:
    """For each hook, a row for each chosen place, one prompt after another."""
    starts = np.cumsum([0, *map(len, places)])
    n_tokens = int(starts[-1])
    values: dict[str, np.ndarray] = {}
    for lines in _equal_lengths(tokens, batch_size):
        recorded = _record(model, torch.stack([tokens[line] for line in lines]), list(axes))
        for hook, activation in recorded.items():
            by_token = activation.movedim(axes[hook], 1).flatten(2).float().cpu()
            # Position embeddings may come once for the whole batch.
            recorded[hook] = by_token.expand(len(lines), -1, -1)
        if not values:  # the widths are known only now
            widths = {hook: activation.shape[-1] for hook, activation in recorded.items()}
            check_size(n_tokens, sum(widths.values()))
            values = {hook: np.empty((n_tokens, widths[hook]), np.float32) for hook in widths}
        for hook, activation in recorded.items():
            for line, by_place in zip(lines, activation.numpy(), strict=True):
                values[hook][starts[line] : starts[line + 1]] = by_place[places[line]]
    return values


def _token_table(
    model: Any, prompts: pd.DataFrame, tokens: list[Tensor], places: list[list[int]]
) -> pd.DataFrame:
    """For each chosen place, its prompt's line with its `pos` and its `token`."""
    by_prompt = [ids[chosen] for ids, chosen in zip(tokens, places, strict=True)]
    chosen_ids = torch.cat(by_prompt).tolist()
    words = {token: model.to_string(torch.tensor([token])) for token in set(chosen_ids)}
    # A part of a character has no text of its own, so such tokens are told apart by number.
    times_read = Counter(words.values())
    for token, word in words.items():
        if times_read[word] > 1 or "\N{REPLACEMENT CHARACTER}" in word:
            words[token] = f"{word}#{token}"
    lines = np.repeat(np.arange(len(prompts)), [len(chosen) for chosen in places])
    meta = prompts.iloc[lines]
    return meta.assign(pos=np.concatenate(places), token=[words[token] for token in chosen_ids])


def _equal_lengths(tokens: list[Tensor], batch_size: int) -> Iterator[list[int]]:
    lengths = np.array([len(ids) for ids in tokens])
    for length in np.unique(lengths):
        lines = np.flatnonzero(lengths == length).tolist()
        for start in range(0, len(lines), batch_size):
            yield lines[start : start + batch_size]


def _try_sites(
    model: Any, tokens: list[Tensor], hooks: list[str]
) -> tuple[dict[str, int], dict[str, bool]]:
    """Each hook's one axis that grows with the prompt, and whether it reads later tokens.

    Some hooks have their heads before that axis. A model's config does not say which read ahead.
    """
    first, last = torch.cat(tokens).aminmax()
    trials = ([first, first], [first, first, first], [first, first, last])
    short, long, changed = (_record(model, torch.stack(ids)[None], hooks) for ids in trials)
    axes, reads_ahead = {}, {}
    for hook in hooks:
        growth = np.subtract(long[hook].shape, short[hook].shape)
        axis = axes[hook] = int(growth.argmax())
        if growth.sum() != 1 or long[hook].shape[axis] != 3 or len(growth) < 3 or axis == 0:
            raise InputError(
                f"{hook} does not have one vector for each token of a prompt. Choose another site."
            )
        before, after = (trial[hook].narrow(axis, 0, 2) for trial in (long, changed))
        rounding = max(1e-5, 4 * torch.finfo(torch.result_type(before, 1.0)).eps)
        reads_ahead[hook] = bool((after - before).abs().max() > rounding * before.abs().max())
    return axes, reads_ahead


@torch.no_grad()
def _record(model: Any, tokens: Int[Tensor, "batch pos"], hooks: list[str]) -> dict[str, Tensor]:
    """Copies, as a later hook may work in place."""
    recorded = {}

    def keep(name: str, activation: Tensor, hook: object) -> None:
        # A mixture of experts lines up the tokens of all rows, as [batch * pos, width].
        if activation.shape[:-1] == (tokens.numel(),):
            activation = activation.unflatten(0, tokens.shape)
        recorded[name] = activation.clone()

    options: dict[str, Any] = {}
    if _is_encoder_decoder(model):  # one token, so that no decoder's site passes for the prompt's
        options["decoder_input_ids"] = tokens[:, :1]
    # The later layers and the logits are most of a language model's work.
    layers = [layer_of(hook) for hook in hooks]
    can_stop = "stop_at_layer" in inspect.signature(model.forward).parameters
    if can_stop and min(layers) >= 0 and max(layers) + 1 < model.cfg.n_layers:
        options["stop_at_layer"] = max(layers) + 1
    with model.hooks([(hook, partial(keep, hook)) for hook in hooks]):
        model(tokens, **options)
    if missed := [hook for hook in hooks if hook not in recorded]:
        raise InputError(f"The model never reaches {missed[0]}. Switch it on, or choose another.")
    return recorded
