"""Writing poems to templates, and scoring poems, with one model or an ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np

from seqmill.core.results import Hypothesis, Prompt, Scored
from seqmill.data.sampling.batch_sampler import make_micro_batches
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import GenerationOptions
from seqmill.models.songnet import SongNetDecoderState, SongNetModel
from seqmill.tasks.common import generation
from seqmill.tasks.songnet.constraints import Constraint, Lexicon, rhyme_groups
from seqmill.tasks.songnet.forms import PoemInputs
from seqmill.tasks.songnet.notation import Poem, parse_poem
from seqmill.tasks.songnet.reading import SPECIAL_TOKENS, VERSE_END
from seqmill.tasks.songnet.rhymes import end_words, sound_of
from seqmill.tasks.songnet.templates import Template, Verses
from seqmill.utils.errors import InputError, LineError
from seqmill.utils.hardware import Hardware
from seqmill.utils.messages import log

_SLACK = 16  # Tokens by which an unconstrained poem may overrun its template.


@dataclass(frozen=True)
class Writer:
    models: Sequence[SongNetModel]
    vocabulary: WordTokenizer
    lexicon: Lexicon
    hardware: Hardware
    options: GenerationOptions

    def generate(self, prompts: Sequence[Prompt]) -> list[list[Hypothesis]]:
        if any(prompt.prefix is not None for prompt in prompts):
            raise InputError("task=songnet takes no prefix; put fixed text in the template")
        read = {n: self._read(x) for n, x in enumerate(prompts) if x.source.strip()}
        results: list[list[Hypothesis]] = [[] for _ in prompts]
        each = self.find([template for _, template in read.values()])
        for (n, (poem, template)), found in zip(read.items(), each, strict=True):
            text = partial(self._text, poem, template)
            for item in generation.select_nbest(found, self.options, text):
                pieces = self._pieces(template, item)
                results[n].append(Hypothesis(text(item), item.score, pieces, item.log_probs, None))
            self._report_misses(prompts[n].line, template, found[0])
        return results

    def score(self, prompts: Sequence[Prompt]) -> list[Scored]:
        """Each poem, given its own form and punctuation."""
        if any(prompt.reference is not None for prompt in prompts):
            raise InputError("task=songnet scores the poems of its input, and takes no references")
        read = {n: self._read(x)[1] for n, x in enumerate(prompts) if x.source.strip()}
        if unfinished := [prompts[n].line for n, x in read.items() if not x.is_poem]:
            raise LineError(unfinished[0], "this is a template, and only a poem can be scored")
        results = [Scored("", 0.0, [], [], None, 0.0, 0.0)] * len(prompts)
        lengths = np.array([len(read.get(n, ())) for n in range(len(prompts))])
        for ids in make_micro_batches(
            np.flatnonzero(lengths), lengths, generation.FORCED_BATCH_TOKENS
        ):
            inputs = self.hardware.to_device(PoemInputs.of([read[n].form for n in ids]))
            states = [
                x.write(inputs.previous, inputs.layout, inputs.templates) for x in self.models
            ]
            figures = generation.token_stats(self.models, states, inputs.target)
            for n, own in zip(ids, figures.split(lengths[ids].tolist()), strict=True):
                results[n] = generation.scored(prompts[n].source, read[n].pieces, own, None)
        return results

    def find(self, templates: Sequence[Template]) -> list[list[TokenHypothesis]]:
        processors, limits = None, [len(template) - 1 for template in templates]
        if self.options.constrain:
            processors = [Constraint(x, self._groups(x), self.lexicon) for x in templates]
        else:
            limits = [min(limit + _SLACK, self._most - 1) for limit in limits]
        # A constraint writes the unknown token only where it is fixed.
        banned = [WordTokenizer.start, *[WordTokenizer.unk] * (processors is None)]
        starts, nothing = [WordTokenizer.start] * len(limits), [list[int]()] * len(limits)
        rules = Constraints(
            self.options,
            limits,
            nothing,
            WordTokenizer.eos,
            None,
            banned,
            starts,
            processors=processors,
        )
        return generation.search_in_batches(templates, rules, self._begin, self.hardware)

    def verses(self, template: Template, found: TokenHypothesis) -> Verses:
        parts = groupby(self._pieces(template, found), SPECIAL_TOKENS[VERSE_END].__eq__)
        return [list(verse) for is_end, verse in parts if not is_end]

    @property
    def _most(self) -> int:
        return min(model.config.max_length for model in self.models)

    def _groups(self, template: Template) -> list[list[int]]:
        if not (self.options.rhyme or self.options.rhyme_scheme):
            return []
        return rhyme_groups(template, self.options.rhyme_scheme, self.lexicon)

    def _read(self, prompt: Prompt) -> tuple[Poem, Template]:
        try:
            poem = parse_poem(prompt.source)
            template = Template.read(poem.title, poem.verses, self.vocabulary)
        except ValueError as error:
            raise LineError(prompt.line, str(error)) from None
        if (size := max(len(template), len(template.form.title))) > self._most:
            raise LineError(
                prompt.line,
                f"this has {size:,} tokens and markers, and the model's limit is {self._most:,}",
            )
        return poem, template

    def _begin(self, templates: Sequence[Template]) -> list[SongNetDecoderState]:
        inputs = self.hardware.to_device(PoemInputs.of([template.form for template in templates]))
        return [
            SongNetDecoderState(model, inputs.templates, inputs.layout) for model in self.models
        ]

    def _pieces(self, template: Template, found: TokenHypothesis) -> list[str]:
        """An unknown token is the fixed text that it stands for."""
        pieces, written = self.vocabulary.pieces(found.tokens), template.pieces
        return [
            written[n] if found.tokens[n] == WordTokenizer.unk else x for n, x in enumerate(pieces)
        ]

    def _text(self, poem: Poem, template: Template, found: TokenHypothesis) -> str:
        verses = self.verses(template, found)
        held = self.options.constrain
        return poem.written(
            template.spaced(verses) if held else [*map(self.vocabulary.join, verses)]
        )

    def _report_misses(self, line: int, template: Template, found: TokenHypothesis) -> None:
        if (self.options.rhyme or self.options.rhyme_scheme) and not self._groups(template):
            hint = "; part verses with </s>, or add --document block" * (len(template.verses) == 1)
            log.warning(f"line {line} has no verses that are to rhyme{hint}")
        words = end_words(self.verses(template, found))
        for group in self._groups(template):
            own = [words[verse] for verse in group if words[verse]]
            sounds = {*map(sound_of, own)}
            if len(own) > 1 and (len(sounds) > 1 or None in sounds):
                log.warning(f"line {line}: no rhyme could be made of {', '.join(own)}")
