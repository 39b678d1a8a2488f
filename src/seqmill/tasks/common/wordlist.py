"""The `tokenizer.*` keys of the tasks whose tokens are whole words or characters."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from seqmill.data.tokenizers.vocabulary import load_tokenizer
from seqmill.data.tokenizers.words import Unit, WordTokenizer, cut_text
from seqmill.recipe.schema import TokenizerSection
from seqmill.recipe.section import Name, Names, setting
from seqmill.utils.errors import InputError
from seqmill.utils.messages import log

_USUAL_COUNT = 2


class WordSection(TokenizerSection):
    vocab_size: Annotated[int, Field(ge=5)] | None = setting(
        None, "Keep only this many of the commonest tokens, markers included."
    )
    path: Name | None = setting(None, "Use this vocabulary file, or this model's, instead.")
    add_tokens: Names | None = setting(None, "Words or characters to add, as in `a,b`.")
    add_tags: Names | None = setting(None, "Not for this task.")
    unit: Unit | None = setting(
        None, "`words` cuts punctuation off, and `spaces` does not. Default: the task's."
    )
    min_count: PositiveInt | None = setting(
        None, "Rarer tokens are unknown. Default: 2, and 1 for a vocabulary file."
    )

    def inherited(self, origin: WordTokenizer | None, init: str | None) -> WordTokenizer | None:
        """The vocabulary of the weights that the run starts from, or of a model in `path`."""
        path = Path(self.path).expanduser() if self.path else None
        if origin and init and not (path and path.is_file()) and (path or self.min_count):
            key = "path" if path else "min_count"
            log.warning(f"tokenizer.{key} is unused, since the weights bring their own vocabulary")
        if origin is None and path and path.is_dir():
            if not isinstance(other := load_tokenizer(path), WordTokenizer):
                raise InputError(f"tokenizer.path={path} has subwords, and this task whole tokens")
            origin = other
        if origin and self.unit not in (None, origin.unit):
            raise InputError(f"tokenizer.unit={self.unit}, but the vocabulary is of {origin.unit}")
        return origin

    def vocabulary(
        self,
        markers: Sequence[str],
        unit: Unit,
        inherited: WordTokenizer | None,
        counted: Callable[[], dict[str, int]],
        read: Callable[[Path, int], list[str]],
    ) -> WordTokenizer:
        """`counted` gives the corpus's counts, and `read` a file's tokens of some least count."""
        if inherited:
            words = inherited.words
            if self.vocab_size and self.vocab_size + len(self.add_tokens or ()) < inherited.size:
                raise InputError(
                    f"the run starts from a vocabulary of {inherited.size:,}; "
                    "leave out tokenizer.vocab_size"
                )
            if self.path and (path := Path(self.path).expanduser()).is_file():
                listed = read(path, self.min_count or 1)
                if listed != words[: len(listed)]:
                    raise InputError(f"tokenizer.path={path} is not the vocabulary of the weights")
        elif self.path:
            words = read(Path(self.path).expanduser(), self.min_count or 1)
        else:
            least = self.min_count or _USUAL_COUNT
            words = [word for word, count in counted().items() if count >= least]
            words = words[: self.vocab_size and self.vocab_size - len(markers)]
        if not words:
            raise InputError("the vocabulary would be empty; lower tokenizer.min_count")
        for token in self.add_tokens or ():
            if cut_text(token, unit) != [token]:
                raise InputError(f"tokenizer.add_tokens: {token} is not one of the {unit}")
        return WordTokenizer(markers, words, unit).adding(
            self.add_tokens or (), self.add_tags or ()
        )
