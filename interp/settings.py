"""The base of everything that is stored as JSON or read from a configuration file."""

from typing import Annotated, Any, Never, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from interp.errors import InputError, check_choice, check_ordered


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise InputError(f"Expected a number, not {value!r}.")
    return value


def _not_ambiguous(value: object) -> object:
    if str(value).endswith(".000"):  # eight in English, and eight thousand in German
        raise InputError(f"{value} is ambiguous. Write a whole number without a point.")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_flag), BeforeValidator(_not_ambiguous), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_not_a_flag), BeforeValidator(_not_ambiguous), Field(ge=1)]
Amount = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[Amount, Field(le=1)]


class Settings(BaseModel):
    """Frozen, checked fields. A mistake raises `InputError`, in one line."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, /, *unnamed: Never, **fields: Any) -> None:
        known = type(self).model_fields
        if unnamed:
            named = ", ".join(f"{key}=..." for key in list(known)[: len(unnamed)])
            raise InputError(f"Name the arguments, as in {type(self).__name__}({named}).")
        for key, value in fields.items():
            check_choice("configuration key", key, known)
            check_ordered(key, value)
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(_first_problem(error)) from None

    def replace(self, /, **changes: Any) -> Self:
        """Make a checked copy with some fields changed.

        Args:
            **changes: The new values, by field.

        Returns:
            The copy. This one is frozen, and stays as it is.

        Raises:
            InputError: For an unknown field, or a value that does not fit.
        """
        return type(self)(**given_fields(self) | changes)


def given_fields(settings: Settings) -> dict[str, Any]:
    """The fields that were not left to their defaults."""
    return {name: value for name, value in settings if name in settings.model_fields_set}


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        message = "A value is required."
    elif problem["type"] == "tuple_type":
        message = f"Expected a list in square brackets, not {problem['input']!r}."
    else:
        message = f"{problem['msg']}, not {problem['input']!r}."
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {message}" if place else message
