"""What recipes are made of: groups of keys, and the kinds of value that several keys have."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
)
from pydantic.fields import FieldInfo

Rate = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Length = Annotated[int, Field(ge=2, le=2**16)]


def _split(value: Any) -> Any:
    return str(value).split(",") if isinstance(value, str | int | float) else value


Names = Annotated[list[Name], BeforeValidator(_split)]
Rates = Annotated[list[PositiveFloat], BeforeValidator(_split)]
Numbers = Annotated[list[PositiveInt], BeforeValidator(_split)]


def _updates_or_share(value: float) -> float:
    if value < 0 or (value > 1 and value % 1):
        raise ValueError("should be a whole number of updates, or a share below 1")
    return int(value) if value % 1 == 0 else value


Span = Annotated[float, AfterValidator(_updates_or_share), PlainSerializer(lambda x: x)]


def setting(default: Any, description: str, *, free: bool = False) -> Any:
    """Declare a key. A `free` key may change when a run is resumed."""
    return Field(default, description=description, json_schema_extra={"free": free})


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @classmethod
    def walk(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
        """Each dotted key that holds a value, with its declaration."""
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                yield from field.annotation.walk(f"{prefix}{name}.")
            else:
                yield prefix + name, field

    def flat(self) -> dict[str, Any]:
        """Every value, by dotted key."""
        values: dict[str, Any] = {}
        for name, value in self:
            if isinstance(value, Section):
                values |= {f"{name}.{key}": item for key, item in value.flat().items()}
            else:
                values[name] = self.model_dump(include={name})[name]
        return values

    def changed(self, values: dict[str, Any]) -> Self:
        """A copy with these values, by dotted key."""
        return self.model_validate(nest(self.flat() | values))

    def filled(self, choices: dict[str, Any]) -> Self:
        """A copy with the choices, by dotted key, in place of the values that are None."""
        current = self.flat()
        return self.changed({key: value for key, value in choices.items() if current[key] is None})


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    """`{"a.b": 1}` to `{"a": {"b": 1}}`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree
