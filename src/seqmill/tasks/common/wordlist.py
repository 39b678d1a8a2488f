"""The `tokenizer.*` keys of the tasks whose tokens are whole words or characters."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from seqmill.data.tokenizers.vocabulary import load_tokenizer
from seqmill.data.tokenizers.words import Unit, WordTokenizer, split_text
from seqmill.recipe.schema import TokenizerSection
from seqmill.recipe.section import Name, Names, setting
from seqmill.utils import limits
from seqmill.utils.errors import InputError
from seqmill.utils.files import user_path
from seqmill.utils.numbers import (
    Count,
    Whole,
)

# Maps a vocabulary file and a minimum count to the tokens that the file lists, commonest first.
VocabularyReader = Callable[[Path, int], list[str]]
_DEFAULT_MIN_COUNT = 2


class WordSection(TokenizerSection):
    """The `tokenizer.*` keys of a vocabulary that is a plain list of words or characters."""

    vocab_size: Annotated[Whole, Field(ge=5, le=limits.ROWS)] | None = setting(
        None, "Keep only this many of the commonest tokens, special tokens included."
    )
    path: Name | None = setting(
        None, "Use this vocabulary file, or this model's vocabulary, instead of making one."
    )
    add_tokens: Names | None = setting(
        None, "Words or characters to add to the vocabulary, as in `a,b`."
    )
    add_tags: Names | None = setting(None, "Special tokens cannot be added in this task.")
    unit: Unit | None = setting(
        None,
        "What one token is. `words` cuts punctuation off, and `spaces` does not. "
        "Default: `characters` for text without spaces between its words, such as Chinese or Thai; "
        "otherwise `spaces` for elmo and `words` for songnet.",
    )
    min_count: Count | None = setting(
        None,
        "Tokens that occur fewer times than this are unknown. "
        "Default: 2, and 1 for a vocabulary file.",
    )

    def unused_beside(self, origin: WordTokenizer | None) -> dict[str, str]:
        """Return the recipe's keys that an inherited vocabulary deprives of effect, with reasons.

        `origin` is as for `inherited`.
        """
        if self.path and user_path(self.path).is_file():
            return {}  # The file is checked against any inherited vocabulary.
        if origin:
            keys = ("tokenizer.path", "tokenizer.min_count")
            return dict.fromkeys(keys, "when model.init brings its own vocabulary")
        return {"tokenizer.min_count": "on another model's vocabulary"} if self.path else {}

    def inherited(self, origin: WordTokenizer | None) -> WordTokenizer | None:
        """Return the vocabulary that the run must keep, if there is one.

        That is `origin`, which is the vocabulary of the weights that the run starts from, or else
        that of a model folder in `tokenizer.path`.
        """
        path = user_path(self.path) if self.path else None
        inherited = origin
        if origin is None and path and path.is_dir():
            tokenizer = load_tokenizer(path)
            if not isinstance(tokenizer, WordTokenizer):
                raise InputError(f"tokenizer.path={path} has subwords, and this task whole tokens")
            inherited = tokenizer
        if inherited and self.unit not in (None, inherited.unit):
            raise InputError(
                f"tokenizer.unit={self.unit}, but the vocabulary is of {inherited.unit}"
            )
        return inherited

    def vocabulary(
        self,
        special_tokens: Sequence[str],
        unit: Unit,
        inherited: WordTokenizer | None,
        count_corpus: Callable[[], dict[str, int]],
        read_file: VocabularyReader,
    ) -> WordTokenizer:
        """Return the inherited vocabulary, a file's or the corpus's, with any added tokens.

        `count_corpus` returns the corpus's token counts, commonest first. It is only called if the
        vocabulary comes from there.
        """
        if inherited:
            self._check_agrees(inherited, read_file)
            words = inherited.words
        elif self.path:
            words = read_file(user_path(self.path), self.min_count or 1)
        else:
            min_count = self.min_count or _DEFAULT_MIN_COUNT
            words = [word for word, count in count_corpus().items() if count >= min_count]
            if self.vocab_size:
                words = words[: self.vocab_size - len(special_tokens)]
        if not words:
            raise InputError("the vocabulary would be empty; lower tokenizer.min_count")
        for token in self.add_tokens or ():
            if split_text(token, unit) != [token]:
                raise InputError(f"tokenizer.add_tokens: {token} is not one of the {unit}")
        tokenizer = WordTokenizer(special_tokens, words, unit)
        return tokenizer.with_added_tokens(self.add_tokens or (), self.add_tags or ())

    def _check_agrees(self, inherited: WordTokenizer, read_file: VocabularyReader) -> None:
        """Raise if `vocab_size`, or a vocabulary file in `path`, contradicts an inherited one."""
        if self.vocab_size and self.vocab_size + len(self.add_tokens or ()) < inherited.size:
            raise InputError(
                f"the run starts from a vocabulary of {inherited.size:,}; "
                "leave out tokenizer.vocab_size"
            )
        path = user_path(self.path) if self.path else None
        if path and path.is_file():
            listed = read_file(path, self.min_count or 1)
            if listed != inherited.words[: len(listed)]:
                raise InputError(f"tokenizer.path={path} is not the vocabulary of the weights")
