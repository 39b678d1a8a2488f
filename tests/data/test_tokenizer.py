import io
import os
import signal
import threading

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from support import number_pairs

from seqmill import InputError
from seqmill.data.tokenizers.base import learn_tokenizer
from seqmill.data.tokenizers.vocabulary import load_tokenizer
from seqmill.utils.text import read_lines

TEXTS = [side for pair in number_pairs(300, 0) for side in pair] + ["</s> <pad> <s> <unk> s/s"] * 50
TYPED = "one </s> two<pad><s> [SEP] [MASK] __de__"
LEARNT = learn_tokenizer(TEXTS, 400)


@given(st.text(st.characters(codec="utf-8")))
@example("，？ x² a\u00a0b\u200bc  two  spaces 😀 ጤና नमस्ते ▁ Ġ")
@example(" leading and trailing ")
@example(TYPED + "<unk>")
def test_a_learnt_tokenizer_gives_any_text_back(text):
    (ids,) = LEARNT.encode([text])
    assert LEARNT.decode(ids) == text
    assert LEARNT.special_ids.isdisjoint(ids)


def test_learning_is_repeatable_whatever_the_order():
    assert learn_tokenizer(reversed(TEXTS), 400).content == LEARNT.content


def test_multi30k_comes_back_unchanged_from_a_repeatable_vocabulary(real_data):
    lines = list(read_lines(real_data / "multi30k/train.de"))
    tokenizer = learn_tokenizer(lines, 4000)
    assert tokenizer.size == 4000
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(lines)] == lines
    assert learn_tokenizer(lines, 4000).content == tokenizer.content


def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=40, minloglevel=2, **options
    )
    return model.getvalue()


def unigram_json(markers):
    pieces = [*markers, *sorted(set("".join(TEXTS)) - {" "}), "▁"]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], unk_id=0))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace()
    inner.add_special_tokens(markers)
    inner.enable_truncation(3)
    inner.enable_padding(length=50)
    return inner.to_str().encode()


GIVEN = {
    "sentencepiece": sentencepiece_model,
    "sentencepiece without an end marker": lambda: sentencepiece_model(eos_id=-1),
    "unigram": lambda: unigram_json(["<unk>", "</s>", "<pad>"]),
    "unigram without an end marker": lambda: unigram_json(["<unk>"]),
}


@pytest.mark.parametrize("kind", GIVEN)
def test_given_tokenizers_keep_typed_markers_as_text(tmp_path, kind):
    (tmp_path / "given").write_bytes(GIVEN[kind]())
    tokenizer = load_tokenizer(tmp_path / "given")
    text = "one </s> two <pad> three"
    ids, foreign = tokenizer.encode([text, "汉"])
    assert tokenizer.decode(ids) == text
    assert tokenizer.special_ids.isdisjoint(ids)
    assert tokenizer.eos in tokenizer.special_ids and tokenizer.eos < tokenizer.size
    assert tokenizer.unk in foreign

    tokenizer.save(tmp_path)
    again = load_tokenizer(tmp_path)
    assert (again.encode([text]), again.eos, again.size) == ([ids], tokenizer.eos, tokenizer.size)


@pytest.mark.parametrize("content", [b"", b"{}", b"hello 12\nworld 3\n"])
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "given").write_bytes(content)
    with pytest.raises(InputError, match="given is neither"):
        load_tokenizer(tmp_path / "given")


def test_a_signal_ends_the_wait_for_a_vocabulary_at_once():
    released = threading.Event()

    def texts():
        os.kill(os.getpid(), signal.SIGINT)
        yield str(released.wait(30))
        released.clear()

    with pytest.raises(KeyboardInterrupt):
        learn_tokenizer(texts(), 300)
    (learner,) = [x for x in threading.enumerate() if x.name == "seqmill-vocabulary"]
    released.set()
    learner.join()
    assert learner.daemon and released.is_set()  # It read no further.


def test_an_error_in_the_texts_reaches_the_caller():
    def texts():
        yield "one two"
        raise InputError("the file has changed")

    with pytest.raises(InputError, match="the file has changed"):
        learn_tokenizer(texts(), 300)
