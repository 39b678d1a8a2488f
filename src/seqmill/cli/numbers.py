"""Options that take a whole number, as people type one and up to a limit."""

from typing import Any

from pydantic import TypeAdapter, ValidationError
from typer import BadParameter, Option

from seqmill.utils.escaping import quoted
from seqmill.utils.problems import first_problem


def whole_number_option(kind: Any, help: str | None) -> Any:
    """Return an option whose value is of a `kind` from `seqmill.utils.numbers`, such as `Count`."""

    def parse(text: str) -> int:
        """Return the number that was typed, or raise an error to which typer adds the flag."""
        try:
            return TypeAdapter(kind).validate_python(text)
        except ValidationError as error:
            raise BadParameter(f"it {first_problem(error).reason}, not {quoted(text)}") from None

    return Option(parser=parse, metavar="N", help=help)
