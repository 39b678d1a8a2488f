"""The queries that a re-ranker was trained and validated on, which its model folder stores.

A query is known by its text, in any case, spacing or Unicode form, since its id may be any.
"""

import base64
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Protocol, Self, runtime_checkable

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from seqmill.data.matching import text_key


def _pack(keys: frozenset[int]) -> str:
    """Return 64-bit keys as base64 in rising order, which takes 11 characters for each."""
    return base64.b64encode(np.array(sorted(keys), "<u8").tobytes()).decode()


def _unpack(keys: Any) -> Any:
    """Return the keys that `_pack` made a string of, and anything else as it is."""
    if not isinstance(keys, str):
        return keys
    return np.frombuffer(base64.b64decode(keys, validate=True), "<u8").tolist()


_Keys = Annotated[frozenset[int], BeforeValidator(_unpack), PlainSerializer(_pack)]


class QueryRecord(BaseModel):
    """The split of a run's queries, with those of the runs that it descends from."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    trained: _Keys = frozenset()
    validated: _Keys = frozenset()  # None of these is among `trained`.

    def unseen(self, queries: Mapping[str, str]) -> dict[str, str]:
        """Return those of some texts by id that were not trained on."""
        return {name: text for name, text in queries.items() if text_key(text) not in self.trained}

    def held_out(self, queries: Mapping[str, str]) -> dict[str, str]:
        """Return those of some texts by id that were validated on."""
        return {name: text for name, text in queries.items() if text_key(text) in self.validated}

    def extended(self, trained: Iterable[str] = (), validated: Iterable[str] = ()) -> Self:
        """Return this record with the texts of some more queries."""
        all_trained = self.trained.union(map(text_key, trained))
        all_validated = self.validated.union(map(text_key, validated))
        return type(self)(trained=all_trained, validated=all_validated - all_trained)


@runtime_checkable
class KnowsItsQueries(Protocol):
    """A predictor that can tell which queries its model has seen."""

    query_record: QueryRecord | None  # This is None if the model's run stored no record.
