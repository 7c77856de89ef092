"""Every public name is in the reference, and explains the arguments that are its own."""

import inspect
import re
from functools import cached_property
from pathlib import Path

import pytest

import interp
import training

PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (interp, training)
    for name in package.__all__
}


def is_ours(function):
    return getattr(function, "__module__", "").partition(".")[0] in ("interp", "training")


def with_members(name, value):
    yield name, value
    for member in dir(value) if inspect.isclass(value) else ():
        found = inspect.getattr_static(value, member)
        function = found.func if isinstance(found, cached_property) else found
        function = getattr(function, "__func__", function)
        is_refusal = getattr(function, "__name__", "") == "refuse"
        if member[0] != "_" and is_ours(function) and not is_refusal:
            yield f"{name}.{member}", function


def test_the_reference_lists_every_public_name_once():
    pages = (Path(__file__).parents[1] / "docs/reference").glob("*.md")
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    listed = re.findall(r"^::: ((?:interp|training)\.\S+)", text, re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)


@pytest.mark.parametrize("public", [name for name in PUBLIC if callable(PUBLIC[name])])
def test_every_argument_is_explained(public):
    unexplained = []
    for name, value in with_members(public, PUBLIC[public]):
        doc = value.__doc__ or ""
        if not doc:
            unexplained.append(name)
        elif inspect.isfunction(value) and not doc.startswith("As in "):
            # A method's first argument is its object, whatever it is called.
            arguments = list(inspect.signature(value).parameters)[name != public :]
            unexplained += [
                f"{name}({argument})"
                for argument in arguments
                if not re.search(rf"^\s+\**{argument}:", doc, re.MULTILINE)
            ]
    assert unexplained == []
