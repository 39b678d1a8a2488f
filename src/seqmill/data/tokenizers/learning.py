"""Learning a byte-level BPE vocabulary, in time and memory that follow the text's size alone."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import takewhile

import regex
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from seqmill.data.tokenizers.base import SPECIAL_TOKENS
from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer

# A word keeps its combining marks, so that Indic scripts are not cut at every vowel.
_WORD_PATTERN = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"
_WORD_END = regex.compile(r"\S\s|[\p{L}\p{M}]\p{P}")  # No word spans either of these pairs.
# Each merge reads all of every word that it touches, so longer runs are divided while learning.
_LONGEST_WORD = 256
_PART_LENGTH = 4096  # The trainer needs hundreds of bytes for each character of a text.


def learn_tokenizer(
    texts: Iterable[str], vocab_size: int, tags: Sequence[str] = ()
) -> JsonTokenizer:
    """Learn byte-level BPE, which gives any text back unchanged. `tags` become special tokens.

    Every text gains one leading space and loses it on decoding, so a sentence's first word has
    the same pieces as elsewhere. The result does not depend on the order of the texts.
    """
    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.pre_tokenizer = _word_splitter(_WORD_PATTERN.replace("+", f"{{1,{_LONGEST_WORD}}}"))
    bpe.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[*SPECIAL_TOKENS, *tags],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    _train_interruptibly(bpe, trainer, (part for text in texts if text for part in _parts(text)))
    bpe.normalizer = normalizers.Prepend(" ")
    bpe.pre_tokenizer = _word_splitter(_WORD_PATTERN)
    return JsonTokenizer(bpe.to_str().encode())


def _word_splitter(pattern: str) -> pre_tokenizers.PreTokenizer:
    """Return the steps that cut a text into the matches of a pattern, and spell those as bytes."""
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def _parts(text: str) -> Iterator[str]:
    """Yield a text after its leading space, in short parts that are cut between words."""
    text = f" {text}"
    start = 0
    while len(text) - start > 2 * _PART_LENGTH:
        cut = start + _PART_LENGTH
        word_end = _WORD_END.search(text, cut, cut + _PART_LENGTH)
        cut = word_end.start() + 1 if word_end else cut
        yield text[start:cut]
        start = cut
    yield text[start:]


def _train_interruptibly(
    bpe: tokenizers.Tokenizer, trainer: trainers.BpeTrainer, texts: Iterable[str]
) -> None:
    """Train on a thread that nothing waits for, so that a signal's exception leaves at once.

    The thread also keeps the fragmented heap that learning leaves from the model's training,
    since in glibc another thread has another heap.
    """
    outcome: Future[None] = Future()
    abandoned = threading.Event()

    def train() -> None:
        """Read the texts for as long as the result is wanted, and learn from them."""
        try:
            bpe.train_from_iterator(takewhile(lambda _: not abandoned.is_set(), texts), trainer)
        except BaseException as error:  # A panic in Rust is no `Exception`.
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    try:
        threading.Thread(target=train, name="seqmill-vocabulary", daemon=True).start()
        # An endless wait would miss a signal that the system gave to another thread.
        while not wait([outcome], timeout=0.1).done:
            pass
    finally:
        abandoned.set()
    outcome.result()
