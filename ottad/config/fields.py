"""The kinds of value that the config's sections are made of."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from ottad.config import places, uris
from ottad.files import as_text
from ottad.views import Box


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def beside_config(path: Path, info: ValidationInfo) -> Path:
    """The libraries that read models and state take only names that are text."""
    path = places.anchored(path, info.context or Path())
    if as_text(path) != str(path):
        raise ValueError(f"is {as_text(path)}, which isn't UTF-8; rename it")
    return path


def _plain_name(name: str) -> str:
    if not uris.NAME.fullmatch(name):
        raise ValueError("should be 1 to 64 letters, digits, `_`, `-` or `.`")
    return name


def _inside_frame(box: Box) -> Box:
    left, top, width, height = box
    if not (width > 0 and height > 0):
        raise ValueError("is empty; it should be [left, top, width, height], in fractions")
    if max(left + width, top + height) > 1 + 1e-9:
        raise ValueError("should be [left, top, width, height], in fractions, inside the frame")
    return box


Number = BeforeValidator(_not_bool)
Positive = Annotated[float, Field(gt=0), Number]
NonNegative = Annotated[float, Field(ge=0), Number]
Fraction = Annotated[float, Field(ge=0, le=1), Number]
Count = Annotated[int, Field(ge=1), Number]
Whole = Annotated[int, Field(ge=0), Number]
Switch = Annotated[bool, Field()]
File = Annotated[Path, AfterValidator(beside_config)]
Name = Annotated[str, AfterValidator(_plain_name)]
Roi = Annotated[tuple[Fraction, Fraction, Fraction, Fraction], AfterValidator(_inside_frame)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, values: Any) -> Any:
        return {k: v for k, v in values.items() if v is not None} if isinstance(values, dict) else values


def key(default: Any, meaning: str, **limits: Any) -> Any:
    if callable(default):
        return Field(default_factory=default, description=meaning, **limits)
    return Field(default, description=meaning, **limits)
