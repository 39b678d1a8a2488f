"""Giving a command the fields of `GenerationOptions` as its options, so that each stands once."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

from typer import Option

from seqmill.cli.numbers import whole_number_option
from seqmill.decode.options import MODEL_OPTIONS, GenerationOptions
from seqmill.utils.numbers import Whole

Command = Callable[..., None]


def with_generation_options(names: Iterable[str]) -> Callable[[Command], Command]:
    """Return a decorator that puts these options in place of a command's `option_values`.

    The command then receives their values in that parameter, as one dictionary.
    """
    added = [_as_parameter(name) for name in names]

    def decorate(command: Command) -> Command:
        """Return the command, wrapped so that its signature lists the generation options."""
        parameters = []
        for parameter in inspect.signature(command).parameters.values():
            parameters += added if parameter.name == "option_values" else [parameter]

        @wraps(command)
        def collect_values(**arguments: Any) -> None:
            """Call the command with the generation options gathered into `option_values`."""
            values = {parameter.name: arguments.pop(parameter.name) for parameter in added}
            command(**arguments, option_values=values)

        # typer reads a command's options from these two attributes.
        vars(collect_values)["__signature__"] = inspect.Signature(parameters)
        collect_values.__annotations__ = {p.name: p.annotation for p in parameters}
        return collect_values

    return decorate


def checked_options(values: Mapping[str, Any]) -> GenerationOptions:
    """Check the options' values, and name a bad one by its flag."""
    return GenerationOptions.checked(values, spell=_flag)


def _flag(name: str) -> str:
    """Return a field's name as a command-line flag: `--top-k` for `top_k`."""
    return "--" + name.replace("_", "-")


def _plain_type(kind: Any) -> Any:
    """Return a field's type without pydantic's constraints, which typer cannot read."""
    if get_origin(kind) is Annotated:
        return get_args(kind)[0]
    return _plain_type(get_args(kind)[0]) | None if NoneType in get_args(kind) else kind


def _as_parameter(name: str) -> inspect.Parameter:
    """Return the parameter by which typer offers one field of `GenerationOptions`."""
    field = GenerationOptions.model_fields[name]
    kind: Any = _plain_type(field.annotation)
    is_whole_number = kind in (int, int | None)
    default = field.default
    if name in MODEL_OPTIONS:  # The model decides unless the user does.
        kind, default = kind | None, None
    # A switch that is off by default needs no `--no-` form.
    flags = [_flag(name)] if default is False else []
    option = Option(*flags, help=field.description)
    if is_whole_number:  # `checked_options` holds it to its limits.
        option = whole_number_option(Whole, field.description)
    annotation = Annotated[kind, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
