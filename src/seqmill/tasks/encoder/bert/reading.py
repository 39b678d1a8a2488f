"""From a recipe's files to segments: documents, or GluonNLP's shards."""

from pathlib import Path

from seqmill.data.corpus import Corpus
from seqmill.data.documents import Texts
from seqmill.data.shards import NpzShards
from seqmill.data.store import TokenStore
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.vocabulary import load_tokenizer
from seqmill.tasks.encoder.bert.examples import SpecialTokens
from seqmill.tasks.encoder.bert.recipe import BertDataSection
from seqmill.tasks.encoder.bert.segments import DocumentSegments, Segments, ShardSegments
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, log


def corpus_of(
    data: BertDataSection, split: str, model: tuple[Tokenizer, SpecialTokens] | None = None
) -> Corpus:
    """Shards can be read only once the model's vocabulary is known."""
    documents = data.sentences(split)
    kinds = {path.suffix == ".npz" for (path,) in documents.parts}
    if len(kinds) > 1:
        raise InputError(f"data.{split} names both .npz shards and other files")
    if kinds == {False}:
        return documents
    described = documents.key, documents.parts, {"tokens": "", "notes": ""}, documents.reading
    if model is None:
        return NpzShards(*described, (), (0, 0))
    tokenizer, markers = model
    ids = list(range(tokenizer.size))
    if data.vocabulary is not None:
        theirs = load_tokenizer(Path(data.vocabulary).expanduser())
        ids = []
        for piece in theirs.pieces(range(theirs.size)):
            if (index := tokenizer.id_of(piece)) is None:
                raise InputError(f"data.vocabulary has {piece}, and the model's vocabulary has not")
            ids.append(index)
    return NpzShards(*described, tuple(ids), (markers.cls, markers.sep))


def segments_of(
    store: TokenStore,
    markers: SpecialTokens,
    max_length: int,
    pairs: bool,
    short_share: float,
    seed: int,
) -> Segments:
    shards = isinstance(store.corpus.first, NpzShards)
    room = max_length - 2 - markers.between * (pairs or shards)
    if room < 2:
        raise InputError(f"data.max_length={max_length} leaves no room between the markers")
    if not shards:
        return DocumentSegments(Texts(store), room, pairs, short_share, seed)
    segments = ShardSegments(store, room)
    if segments.cut:
        cut = counted(segments.cut, "example")
        log.warning(f"{store.corpus.key}: {cut} over data.max_length={max_length}, cut to fit")
    return segments
