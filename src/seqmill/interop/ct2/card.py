"""The Python of a model card. CTranslate2 stores neither a tokenizer nor a search's settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.data.tokenizers.python_class import PythonTokenizer
from seqmill.hub.generation import HubGeneration
from seqmill.tasks.common.hub_search import banned_phrases

# The files of a source's SentencePiece model and a target's: seqmill's, M2M100's and Marian's.
_SENTENCEPIECE_FILES = (
    ("tokenizer.model", "tokenizer.model"),
    ("sentencepiece.bpe.model", "sentencepiece.bpe.model"),
    ("source.spm", "target.spm"),
)


class TokenizerCode(NamedTuple):
    """The Python with which a model card tokenises."""

    files: tuple[str, ...]  # The tokenizer's files that it reads.
    setup: str  # Statements that load the tokenizer from `folder`.
    split: str  # An expression for the pieces of the text in `{}`.
    join: str  # An expression for the text of the pieces in `best`.


def tokenizer_code(tokenizer: Tokenizer) -> TokenizerCode:
    """Return the code that runs a tokenizer without seqmill, or raise a `ValueError`."""
    if isinstance(tokenizer, JsonTokenizer):
        return TokenizerCode(
            (tokenizer.filename,),
            "import tokenizers\n\n"
            'tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")\n'
            "tokenizer.encode_special_tokens = True\n"
            "tokenizer.no_padding()\n"
            "tokenizer.no_truncation()\n",
            "tokenizer.encode({}, add_special_tokens=False).tokens",
            "tokenizer.decode([tokenizer.token_to_id(piece) for piece in best])",
        )
    for source, target in _SENTENCEPIECE_FILES:
        if source in tokenizer.files and not isinstance(tokenizer, PythonTokenizer):
            return TokenizerCode(
                (source, target),
                "import sentencepiece\n\n"
                f'reader = sentencepiece.SentencePieceProcessor(f"{{folder}}/{source}")\n'
                f'writer = sentencepiece.SentencePieceProcessor(f"{{folder}}/{target}")\n',
                "reader.encode({}, out_type=str)",
                'writer.decode(best).replace("▁", " ").removeprefix(" ")',
            )
    if not tokenizer.is_pretokenized:
        raise ValueError("its tokenizer needs transformers; export this model to that library")
    return TokenizerCode((), "\n", "({}).split()", '" ".join(best)')


def search_arguments(generation: HubGeneration, pieces: Sequence[str]) -> dict[str, Any]:
    """Return generation settings, less the lengths, as the arguments of CTranslate2's search."""
    options = generation.default_options()
    arguments: dict[str, Any] = {"beam_size": 1 if generation.do_sample else generation.num_beams}
    if generation.do_sample:
        arguments["sampling_topk"] = options["top_k"] or 0
        arguments["sampling_topp"] = options["top_p"] or 1
        arguments["sampling_temperature"] = options["temperature"]
    for name in ("length_penalty", "repetition_penalty", "no_repeat_ngram_size"):
        if getattr(generation, name) != HubGeneration.model_fields[name].default:
            arguments[name] = getattr(generation, name)
    if len(generation.eos_token_id) > 1:
        arguments["end_token"] = [pieces[token] for token in generation.eos_token_id]
    phrases = [*((token,) for token in generation.suppress_tokens), *banned_phrases(generation)]
    arguments["suppress_sequences"] = [
        [pieces[token] for token in phrase] for phrase in phrases if max(phrase) < len(pieces)
    ]
    return arguments


def call_code(function: str, arguments: dict[str, Any], *more: str) -> str:
    """Return a statement that sets `results` from a search of `pieces`. `more` is already code."""
    spelt = [*(f"{name}={value!r}" for name, value in arguments.items()), *more]
    lines = "".join(f"    {argument},\n" for argument in ("[pieces]", *spelt))
    return f"results = {function}(\n{lines})\n"
