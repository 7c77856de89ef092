"""Under `make test-shapes`, jaxtyping passes every function in the source through `check`."""

import inspect
import typing

from jaxtyping import AbstractArray


def check(function):
    """Check the shapes of arrays only. Other bad arguments must reach the library's own errors."""
    signature = inspect.signature(function)
    hints = {name: hint for name, hint in function.__annotations__.items() if arrays_in(hint)}

    def checked(*args, **kwargs):
        values = signature.bind(*args, **kwargs).arguments | {"return": function(*args, **kwargs)}
        for name, hint in hints.items():
            if hasattr(values.get(name), "shape") and not isinstance(values[name], arrays_in(hint)):
                raise TypeError(f"{name} is not a {hint}")
        return values["return"]

    return checked


def arrays_in(hint):
    options = typing.get_args(hint) if typing.get_origin(hint) is typing.Union else [hint]
    return tuple(
        each for each in options if inspect.isclass(each) and issubclass(each, AbstractArray)
    )
