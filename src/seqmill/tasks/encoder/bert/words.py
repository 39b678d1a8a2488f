"""Which tokens begin a word, for whole-word masking in any script."""

from codecs import getincrementaldecoder

import numpy as np
import regex
from numpy.typing import NDArray

from seqmill.data.sequences import Ids
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.utils.messages import log
from seqmill.utils.scripts import UNSPACED, has_unspaced_script, word_boundaries, word_rules_name

_IN_WORD = regex.compile(r"[\p{L}\p{M}\p{N}\p{Join_Control}]")
_UNSPACED_LETTER = regex.compile(rf"(?=\p{{L}})[{UNSPACED}]")
_SPACE_AT_HAN = regex.compile(rf"(?<=\p{{Han}}) (?=[{UNSPACED}])|(?<=[{UNSPACED}]) (?=\p{{Han}})")
_SAMPLE_TOKENS = 100_000
_SAMPLE_PLACES = 100
_LEAST_UNSPACED_SHARE = 0.02  # Less than this is a few names, which are masked by the character.


class WordStarts:
    """Finds where words begin: at spaces and punctuation, or else by ICU's dictionaries."""

    def __init__(self, tokenizer: Tokenizer, corpus_tokens: NDArray[np.integer]) -> None:
        """Take all the tokens of the corpus, whose script decides whether ICU is needed."""
        texts = [
            " " if token in tokenizer.special_ids else tokenizer.decode_continuation([token])
            for token in range(tokenizer.size)
        ]
        self._bytes = [tokenizer.fragments.get(n) or text.encode() for n, text in enumerate(texts)]
        self._continues_word = np.array([bool(_IN_WORD.match(text)) for text in texts])
        self._needs_context = np.array(list(map(has_unspaced_script, texts)))
        self._needs_context[list(tokenizer.fragments)] = True
        # BERT's own tokenizer puts a space around each Chinese character.
        joined, spaced = tokenizer.encode(["中文", "中 文"])
        self._spaces_han = joined == spaced

        sample = self._sample_text(corpus_tokens)
        unspaced_letters = len(_UNSPACED_LETTER.findall(sample))
        self._has_dictionary = unspaced_letters > _LEAST_UNSPACED_SHARE * len(sample)
        if self._has_dictionary:
            log.info(f"Masking whole words, which are found by {word_rules_name(True)}")

    def of(self, tokens: Ids) -> NDArray[np.bool_]:
        """Return whether each token of one sequence begins a word."""
        if not self._needs_context[tokens].any():
            return ~self._continues_word[tokens]
        decoder = getincrementaldecoder("utf-8")("replace")
        text = ""
        offsets = []  # Where each token begins in `text`, or None within a character.
        for token in tokens.tolist():
            offsets.append(None if decoder.getstate()[0] else len(text))
            piece = decoder.decode(self._bytes[token])
            is_added_space = self._spaces_han and _SPACE_AT_HAN.match(text[-1:] + piece, 1)
            text += piece[1:] if is_added_space else piece
        if self._has_dictionary:
            boundaries = word_boundaries(text)
        else:
            boundaries = {letter.start() for letter in _UNSPACED_LETTER.finditer(text)}
        return np.array(
            [
                offset is not None and (offset in boundaries or not _IN_WORD.match(text, offset))
                for offset in offsets
            ]
        )

    def _sample_text(self, tokens: NDArray[np.integer]) -> str:
        """Return the text of some evenly spaced stretches of a corpus."""
        stretches = np.array_split(tokens, _SAMPLE_PLACES)
        sample = np.concatenate([part[: _SAMPLE_TOKENS // _SAMPLE_PLACES] for part in stretches])
        return b"".join(self._bytes[token] for token in sample.tolist()).decode(errors="ignore")
