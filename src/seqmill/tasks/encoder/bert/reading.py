"""Reading a recipe's files, which are documents or GluonNLP's shards, into segments."""

from seqmill.data.corpus import Corpus
from seqmill.data.documents import TokenizedDocuments
from seqmill.data.shards import NpzShards
from seqmill.data.store import TokenStore
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.vocabulary import load_pieces
from seqmill.data.unusable import refuse_overlong_validation, report_rows
from seqmill.tasks.encoder.bert.recipe import BertDataSection
from seqmill.tasks.encoder.bert.segments import DocumentSegments, Segments, ShardSegments
from seqmill.tasks.encoder.special_tokens import SpecialTokens
from seqmill.utils.errors import InputError
from seqmill.utils.files import user_path


def find_corpus(
    data: BertDataSection, split: str, vocabulary: tuple[Tokenizer, SpecialTokens] | None = None
) -> Corpus:
    """Return the documents or the `.npz` shards that `data.train` or `data.valid` names.

    Shards hold token ids, and can be read only if the model's `vocabulary` is given. Without it,
    the result serves only to tell that they are shards.
    """
    documents = data.sentences(split)
    is_shard = [path.suffix == ".npz" for (path,) in documents.parts]
    if not any(is_shard):
        return documents
    if not all(is_shard):
        raise InputError(f"data.{split} names both .npz shards and other files")
    description = documents.key, documents.parts, {"tokens": "", "notes": ""}, documents.reading
    if vocabulary is None:
        return NpzShards(*description, (), (0, 0))
    tokenizer, special_tokens = vocabulary
    model_ids = _model_ids(data.vocabulary, tokenizer)
    return NpzShards(*description, model_ids, (special_tokens.cls, special_tokens.sep))


def make_segments(
    store: TokenStore,
    special_tokens: SpecialTokens,
    max_length: int,
    pairs: bool,
    short_share: float,
    seed: int,
) -> Segments:
    """Divide a tokenised corpus into examples of at most `max_length` tokens, special ones too.

    `pairs`, `short_share` and `seed` apply to documents, as `DocumentSegments` says.
    """
    has_shards = isinstance(store.corpus.first, NpzShards)
    room = max_length - 2
    if pairs or has_shards:
        room -= special_tokens.between
    if room < 2:
        raise InputError(f"data.max_length={max_length} leaves no room between the special tokens")
    if not has_shards:
        return DocumentSegments(TokenizedDocuments(store), room, pairs, short_share, seed)
    segments = ShardSegments(store, room)
    limit = f"data.max_length={max_length}"
    if store.corpus.key == "data.valid":
        advice = "raise data.max_length to the length that the shards were made with"
        refuse_overlong_validation(store, segments.is_cut, limit, advice)
    report_rows(store, {f"over {limit}, cut to fit": segments.is_cut})
    return segments


def _model_ids(vocabulary_file: str | None, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return the model's id for each id of the vocabulary that the shards were made with."""
    if vocabulary_file is None:
        return tuple(range(tokenizer.size))
    ids = []
    for piece in load_pieces(user_path(vocabulary_file)):
        model_id = tokenizer.id_of(piece)
        if model_id is None:
            raise InputError(f"data.vocabulary has {piece}, and the model's vocabulary has not")
        ids.append(model_id)
    return tuple(ids)
