"""Writing poems to templates, and scoring poems, with one model or an ensemble."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from torch import Tensor

from seqmill.core.predictor import Predictor
from seqmill.core.results import Hypothesis, Prompt, Scored
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import LEFT_TO_RIGHT_OPTIONS, GenerationOptions
from seqmill.models.songnet import SongNetDecoderState, SongNetModel
from seqmill.nn.batch import PackedBatch
from seqmill.nn.workspace import Room
from seqmill.tasks.common.search import (
    SCORING_BATCH_TOKENS,
    as_hypothesis,
    as_scored,
    search_in_batches,
    select_nbest,
    token_stats,
)
from seqmill.tasks.common.search_memory import SearchMemory
from seqmill.tasks.songnet.constraints import Lexicon, TemplateProcessor, rhyme_groups
from seqmill.tasks.songnet.forms import pack_forms
from seqmill.tasks.songnet.notation import Poem, parse_poem
from seqmill.tasks.songnet.reading import SPECIAL_TOKENS, VERSE_END
from seqmill.tasks.songnet.rhymes import end_words, rhyme_of
from seqmill.tasks.songnet.templates import FREE_PLACES, Template, Verses
from seqmill.utils.errors import InputError, LineError
from seqmill.utils.hardware import Hardware

_OVERRUN_TOKENS = 16  # An unconstrained poem may be this much longer than its template.


class _Request(NamedTuple):
    """A line of input that is well formed, and short enough for the model."""

    line: int
    poem: Poem  # The line as it was written, whose notation the output follows.
    template: Template


class SongNetPredictor(Predictor):
    """The predictor of `task=songnet`. A line that it cannot read fails alone."""

    name = "task=songnet"
    generate_options = (*LEFT_TO_RIGHT_OPTIONS, "constrain", "rhyme", "rhyme_scheme")
    default_options = MappingProxyType({"sample": True, "top_k": 32})  # As SongNet's authors do.
    models: Sequence[SongNetModel]
    tokenizer: WordTokenizer

    def __init__(
        self, models: Sequence[SongNetModel], tokenizer: WordTokenizer, hardware: Hardware
    ) -> None:
        super().__init__(models, tokenizer, hardware)
        self._memory = SearchMemory(models, hardware)
        self._lexicon = Lexicon(tokenizer, hardware.device)
        self._max_length = min(model.config.max_length for model in models)

    def generate_block(
        self, prompts: Sequence[Prompt], options: GenerationOptions
    ) -> list[list[Hypothesis] | LineError]:
        """Return the n best poems for each template, or an error for an unreadable line."""
        if any(prompt.prefix is not None for prompt in prompts):
            raise InputError("task=songnet takes no prefix; put fixed text in the template")
        requests, errors = self._read_prompts(prompts)
        answers: list[list[Hypothesis] | LineError] = [
            errors.get(index, []) for index in range(len(prompts))
        ]
        searched = self.search([request.template for request in requests.values()], options)
        for (index, request), hypotheses in zip(requests.items(), searched, strict=True):
            text_of = partial(self._text_of, request, options)
            faults = [self._missing_rhyme(request.template, h, options) for h in hypotheses]
            rhyming = [h for h, fault in zip(hypotheses, faults, strict=True) if not fault]
            if hypotheses and not rhyming:
                answers[index] = LineError(request.line, f"no rhyme could be made of {faults[0]}")
                continue
            notes = self._notes(request.template, options)
            poems = [
                as_hypothesis(best, text_of(best), self._pieces_of(request.template, best))
                for best in select_nbest(rhyming, options, text_of)
            ]
            answers[index] = [replace(poem, notes=notes) for poem in poems]
        return answers

    def score_block(
        self, prompts: Sequence[Prompt], options: GenerationOptions
    ) -> list[Scored | LineError]:
        """Score each poem, given its own form and punctuation."""
        if any(prompt.reference is not None for prompt in prompts):
            raise InputError("task=songnet scores the poems of its input, and takes no references")
        requests, errors = self._read_prompts(prompts)
        blank = Scored("", 0.0, [], [], None, 0.0, 0.0)
        answers: list[Scored | LineError] = [
            errors.get(index, blank) for index in range(len(prompts))
        ]
        poems: dict[int, Template] = {}
        for index, (line, _, template) in requests.items():
            if template.is_poem:
                poems[index] = template
            else:
                reason = "this is a template, and only a poem can be scored"
                answers[index] = LineError(line, reason)
        for index, stats in zip(poems, self._teacher_force(list(poems.values())), strict=True):
            answers[index] = as_scored(prompts[index].source, poems[index].pieces, stats)
        return answers

    def tokenized_text(self, prompt: Prompt) -> str:
        """Return a template's fixed text, or nothing for a line that is blank or malformed."""
        try:
            text = "\n".join(parse_poem(prompt.source).verses)
        except ValueError:
            return ""
        return "".join(character for character in text if character not in FREE_PLACES)

    def search(
        self, templates: Sequence[Template], options: GenerationOptions
    ) -> list[list[TokenHypothesis]]:
        """Return the hypotheses of each template, which follow it if `options.constrain` is on."""
        constraints = self._constraints(templates, options)
        searched = search_in_batches(templates, constraints, self._start_decoding, self._memory)
        if not options.constrain:
            return searched
        # The limit is then the template's own length, at which a poem is complete and not cut.
        return [
            [hypothesis._replace(reached_limit=False) for hypothesis in hypotheses]
            for hypotheses in searched
        ]

    def verses_of(self, template: Template, hypothesis: TokenHypothesis) -> Verses:
        """Return the tokens of each verse of a hypothesis that was written to this template."""
        pieces = self._pieces_of(template, hypothesis)
        runs = groupby(pieces, lambda piece: piece == SPECIAL_TOKENS[VERSE_END])
        return [list(verse) for is_verse_end, verse in runs if not is_verse_end]

    def _read_prompts(
        self, prompts: Sequence[Prompt]
    ) -> tuple[dict[int, _Request], dict[int, LineError]]:
        """Return the usable prompts and the errors of the others, by index. Blanks are neither."""
        requests = {}
        errors = {}
        for index, prompt in enumerate(prompts):
            if prompt.source.strip():
                try:
                    requests[index] = self._read_prompt(prompt)
                except ValueError as error:
                    errors[index] = LineError(prompt.line, str(error))
        return requests, errors

    def _read_prompt(self, prompt: Prompt) -> _Request:
        """Parse a template or a poem, or raise a `ValueError` if it is malformed or too long."""
        poem = parse_poem(prompt.source)
        template = Template.read(poem.title, poem.verses, self.tokenizer)
        length = max(len(template), len(template.form.title))
        if length > self._max_length:
            raise ValueError(
                f"this has {length:,} tokens, special ones included, and the model's limit is "
                f"{self._max_length:,}"
            )
        return _Request(prompt.line, poem, template)

    def _constraints(
        self, templates: Sequence[Template], options: GenerationOptions
    ) -> Constraints:
        """Return what the poems for these templates may contain, and their length limits."""
        limits = [len(template) - 1 for template in templates]
        banned = [WordTokenizer.start]
        processors = None
        if options.constrain:
            # A processor allows the unknown token where it is fixed text, and nowhere else.
            processors = [
                TemplateProcessor(template, self._rhyme_groups(template, options), self._lexicon)
                for template in templates
            ]
        else:
            limits = [min(limit + _OVERRUN_TOKENS, self._max_length - 1) for limit in limits]
            banned.append(WordTokenizer.unk)
        return Constraints(
            options,
            limits,
            prefixes=[[] for _ in templates],
            eos=WordTokenizer.eos,
            unk=None,
            banned=banned,
            first=[WordTokenizer.start] * len(templates),
            processors=processors,
        )

    def _rhyme_groups(self, template: Template, options: GenerationOptions) -> list[list[int]]:
        """Return the groups of verses that the options require to rhyme, if any."""
        if not (options.rhyme or options.rhyme_scheme):
            return []
        return rhyme_groups(template, options.rhyme_scheme, self._lexicon)

    def _pack(self, templates: Sequence[Template]) -> PackedBatch:
        """Pack the forms of some templates, and move them to the device."""
        return self.hardware.to_device(pack_forms([template.form for template in templates]))

    def _start_decoding(
        self, templates: Sequence[Template], rooms: Sequence[Room]
    ) -> list[SongNetDecoderState]:
        """Embed a batch of templates, and return each model's decoder state."""
        batch = self._pack(templates)
        return [
            SongNetDecoderState(model, batch, room)
            for model, room in zip(self.models, rooms, strict=True)
        ]

    def _teacher_force(self, poems: Sequence[Template]) -> list[Tensor]:
        """Return the `token_stats` of each poem and its EOS token, given its form."""
        lengths = np.array([len(poem) for poem in poems], np.int64)
        by_poem: dict[int, Tensor] = {}
        for ids in make_micro_batches(np.arange(len(poems)), lengths, SCORING_BATCH_TOKENS):
            batch = self._pack([poems[n] for n in ids])
            assert batch.targets is not None
            states = [model(batch._replace(targets=None)).states for model in self.models]
            stats = token_stats(self.models, states, batch.targets)
            by_poem.update(zip(ids.tolist(), stats.split(lengths[ids].tolist()), strict=True))
        return [by_poem[n] for n in range(len(poems))]

    def _pieces_of(self, template: Template, hypothesis: TokenHypothesis) -> list[str]:
        """Return a hypothesis's tokens as text. An unknown one is the template's fixed text."""
        pieces = self.tokenizer.pieces(hypothesis.tokens)
        fixed_text = template.pieces
        return [
            fixed_text[position] if token == WordTokenizer.unk else pieces[position]
            for position, token in enumerate(hypothesis.tokens)
        ]

    def _text_of(
        self, request: _Request, options: GenerationOptions, hypothesis: TokenHypothesis
    ) -> str:
        """Write a hypothesis in its input's notation, and under constraints with its spacing."""
        verses = self.verses_of(request.template, hypothesis)
        if options.constrain:
            return request.poem.in_same_notation(request.template.with_same_spacing(verses))
        return request.poem.in_same_notation([self.tokenizer.join(verse) for verse in verses])

    def _notes(self, template: Template, options: GenerationOptions) -> tuple[str, ...]:
        """Return a note if rhymes were asked for, and this template has no verses to rhyme."""
        if not (options.rhyme or options.rhyme_scheme) or self._rhyme_groups(template, options):
            return ()
        note = "had no verses that are to rhyme"
        if len(template.verses) == 1:
            note += "; part verses with </s>, or add --document block"
        return (note,)

    def _missing_rhyme(
        self, template: Template, hypothesis: TokenHypothesis, options: GenerationOptions
    ) -> str | None:
        """Return the last words of the first group of verses that should rhyme and does not."""
        for group in self._rhyme_groups(template, options):
            last_words = end_words(self.verses_of(template, hypothesis))
            words = [last_words[verse] for verse in group if last_words[verse]]
            rhymes = {rhyme_of(word) for word in words}
            if len(words) > 1 and (len(rhymes) > 1 or None in rhymes):
                return ", ".join(words)
        return None
