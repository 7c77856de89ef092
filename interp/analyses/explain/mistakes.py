"""Which tokens of a model's own answer are mistakes, and what kind of mistake each is."""

from collections.abc import Sequence

import torch

from interp.tasks.vocabulary import Vocabulary


def due_places(answer: Sequence[int], written: Sequence[int]) -> list[int]:
    """For each written token, the place in the right `answer` that was due there.

    That is the place after the last new token, so a skipped item is one mistake, and what follows
    it in order is none. Both begin after the prompt, and `answer` ends in EOS.
    """
    unused, due, places = list(range(len(answer))), 0, []
    for token in written:
        places.append(due)
        matches = [place for place in unused if answer[place] == token]
        if matches:
            found = min(matches, key=lambda place: (place < due, place))
            unused.remove(found)
            due = min(place for place in [*unused, len(answer) - 1] if place >= found)
        elif token not in answer:  # it stands in for the token that was due
            due = min(due + 1, len(answer) - 1)
    return places


def describe_step(vocab: Vocabulary, answer: Sequence[int], place: int, token: int) -> str:
    """One sentence on writing `token` where `answer[place]` was due."""
    wanted = answer[place]
    said, due = vocab.token_names(torch.tensor([token, wanted]))
    if token == wanted:
        return f"The model writes {said}, which is right."
    if wanted < vocab.eos:
        return f"The model writes {said}, where the answer should open with its task, {due}."
    if wanted == vocab.eos:
        return f"The model fails to stop: it writes {said}, where {due} should end the answer."
    if token == vocab.eos:
        return f"The model stops too soon: it writes {said}, where {due} should come."
    if token < vocab.eos:
        return f"The model writes a task token, {said}, where {due} should come."
    if token in answer[place:]:
        return f"The model skips {due}, and writes {said}, which should come later."
    if token in answer:
        return f"The model goes back to {said}, where {due} should come."
    values = vocab.decode(torch.tensor([token, wanted]))
    differs = (values[0] != values[1]).tolist()
    wrong = [field for field, is_wrong in zip(vocab.fields, differs, strict=True) if is_wrong]
    return f"The model writes {said} for {due}, with the wrong {in_words(wrong, 'and')}."


def in_words(names: Sequence[str], conjunction: str) -> str:
    """As in "shape, color and label"."""
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last
