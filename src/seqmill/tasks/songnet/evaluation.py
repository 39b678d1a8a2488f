"""Validating a SongNet by the poems that it writes to the forms of real ones."""

from seqmill.core.task import Evaluator
from seqmill.data.sequences import Ids
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.tasks.songnet import measures
from seqmill.tasks.songnet.examples import ValidPoems
from seqmill.tasks.songnet.predictor import SongNetPredictor
from seqmill.tasks.songnet.recipe import PoemValidSection
from seqmill.tasks.songnet.rhymes import end_words, group_by_rhyme
from seqmill.tasks.songnet.templates import Verses
from seqmill.utils.errors import InputError
from seqmill.utils.messages import log


class PoemEvaluator(Evaluator):
    """Samples a poem for each template, and measures its format, its rhyme and its variety."""

    def __init__(
        self, poems: ValidPoems, vocabulary: WordTokenizer, section: PoemValidSection, seed: int
    ) -> None:
        self._templates = poems.templates
        self._references = [template.verses for template in poems.templates]
        self._vocabulary = vocabulary
        self._options = GenerationOptions(
            sample=True,
            top_k=section.top_k,
            seed=seed,
            constrain=section.constrain or section.rhyme,
            rhyme=section.rhyme,
        )
        needs_rhyme = section.rhyme or section.metric.startswith("rhyme")
        self._measures_rhyme = _can_measure_rhyme(self._references, needs_rhyme)

    def predict(self, predictor: SongNetPredictor, ids: Ids) -> list[Verses]:
        """Write a poem for each of these templates, and return its verses."""
        templates = [self._templates[n] for n in ids]
        searched = predictor.search(templates, self._options)
        return [
            predictor.verses_of(template, hypotheses[0])
            for template, hypotheses in zip(templates, searched, strict=True)
        ]

    def compute_metrics(self, outputs: list[Verses]) -> dict[str, float]:
        """Return the poems' format F1, their rhyme F1 if it is measured, and their distinct-n."""
        metrics = measures.f1("format", measures.format_overlap, outputs, self._references)
        if self._measures_rhyme:
            metrics |= measures.f1("rhyme", measures.rhyme_overlap, outputs, self._references)
        return metrics | measures.distinct(outputs)

    def files(self, outputs: list[Verses]) -> dict[str, str]:
        """Return the poems as one text, with a blank line between each two."""
        poems = [
            "".join(f"{self._vocabulary.join(verse)}\n" for verse in verses) for verses in outputs
        ]
        return {"txt": "\n".join(poems)}


def _can_measure_rhyme(poems: list[Verses], is_needed: bool) -> bool:
    """Return whether the library for these poems' rhymes is installed. If not, warn or raise."""
    try:
        for verses in poems:
            group_by_rhyme(end_words(verses))
    except InputError as error:
        if is_needed:
            raise
        log.warning(f"rhyme is not measured: {error}")
        return False
    return True
