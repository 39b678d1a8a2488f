"""What the predictors share whose models may come from the hub, with settings of their own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from seqmill.core.predictor import Predictor
from seqmill.decode.characters import whole_characters
from seqmill.decode.constraints import Constraints
from seqmill.decode.options import GenerationOptions
from seqmill.hub.generation import HubGeneration, read_generation
from seqmill.hub.pretrained import Provenance
from seqmill.tasks.common.search_memory import SearchMemory
from seqmill.utils.errors import InputError


class HubAwarePredictor(Predictor):
    """A predictor that generates as transformers does, if its model descends from a hub model."""

    hub: Provenance | None = None
    is_plain_search = False  # If set, any token may follow any other, as in other libraries.

    @cached_property
    def generation(self) -> HubGeneration | None:
        """A hub model's generation settings, or None to search by seqmill's own rules.

        They are read at the first search, so a model whose settings are unusable can still score.
        """
        if self.hub is None:
            return None
        return read_generation(self.hub, self.tokenizer.eos, self.models[0].config.vocab_size)

    @cached_property
    def search_memory(self) -> SearchMemory:
        """The buffers and graphs that this predictor's searches keep from one call to the next."""
        return SearchMemory(self.models, self.hardware)

    def with_defaults(self, options: GenerationOptions) -> GenerationOptions:
        """Fill in the options that were not given, from any hub model's settings."""
        generation = self.generation
        if generation is None:
            return super().with_defaults(options)
        is_chosen = options.is_given("beam") or options.is_given("sample")
        if generation.do_sample and generation.num_beams > 1 and not is_chosen:
            raise InputError(
                "this model's generation settings have do_sample with "
                f"num_beams={generation.num_beams}, and seqmill does not sample within a beam; "
                "choose one, by the option beam or sample"
            )
        return options.with_defaults(generation.default_options())

    @property
    def keeps_characters_whole(self) -> bool:
        """Whether the search is seqmill's own, and need not give another library's output."""
        return self.generation is None and not self.is_plain_search

    def in_whole_characters(self, constraints: Constraints) -> Constraints:
        """Return constraints that also forbid bytes which make no character."""
        if not self.keeps_characters_whole:
            return constraints
        size = self.models[0].config.vocab_size
        characters = whole_characters(self.tokenizer, size, self.hardware.device)
        return replace(constraints, characters=characters)

    def finished_text(self, text: str, tokens: Sequence[int]) -> str:
        """Return an output's text without any broken character, such as one cut by the limit."""
        if not self.keeps_characters_whole:
            return text
        return self.tokenizer.without_broken_characters(text, tokens)

    def is_written(self, token: int) -> bool:
        """Return whether an output's token shows in its text, as no special one of a hub model."""
        tokenizer = self.tokenizer
        is_special = token in tokenizer.special_ids or token == tokenizer.unk
        return not is_special or self.generation is None

    def written(self, tokens: Sequence[int]) -> list[int]:
        """Return the tokens of an output that show in its text."""
        return [token for token in tokens if self.is_written(token)]
