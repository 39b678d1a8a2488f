"""A tokenizer in transformers' format gives the ids and the text that it gives there."""

import io
import json
import shutil
import sys

import pytest
import sentencepiece
import tokenizers
import torch
import transformers as hf
from stock import ENCODER, LINES, write_stock
from support import assert_close

import seqmill
from seqmill.core.model_folder import ModelFolder, write_description
from seqmill.data.tokenizers import hf_folder
from seqmill.data.tokenizers.learning import learn_tokenizer
from seqmill.data.tokenizers.vocabulary import check_added_tokens, load_pieces, load_tokenizer
from seqmill.hub.tokenizer import fit_to_rows
from seqmill.interop.hf.tokenizer_files import write_hub_tokenizer
from seqmill.recipe.schema import TokenizerSection

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
TEXTS = ["Café cafe ONE 東京 かぎ 😀", "one , two . xcovidy covid", " zwei  12\n", "eins"]
PIECES = "[PAD] [UNK] [CLS] [SEP] [MASK] [ ] a , . one two ONE cafe café Café 東 京 東京 かぎ かき"
COVID = {"content": "covid", "special": False, "normalized": False}


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def assert_as_at_home(folder, ours=None, texts=TEXTS):
    ours, theirs = ours or load_tokenizer(folder), hf.AutoTokenizer.from_pretrained(folder)
    expected = theirs(texts, add_special_tokens=False)["input_ids"]
    assert ours.source.encode(texts) == expected == [ours.source.encode([x])[0] for x in texts]
    known = [[index for index in ids if index != ours.unk] for ids in expected]
    assert [ours.source.decode(ids) for ids in known] == theirs.batch_decode(known)
    return ours


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """Copy a stock model into a folder. Each is built once."""
    store = tmp_path_factory.mktemp("stock")

    def copy(name, folder):
        if not (store / name).exists():
            write_stock(name, store / name)
        return shutil.copytree(store / name, folder / name)

    return copy


def write_vocab(folder, **settings):
    (folder / "vocab.txt").write_text("\n".join(PIECES.split()) + "\n", "utf-8")
    update(folder / "config.json", model_type="bert")
    update(folder / "tokenizer_config.json", **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_lower_case": True, "strip_accents": False},
        {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False},
        {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "basic"},
        {"tokenizer_class": "BertJapaneseTokenizer", "subword_tokenizer_type": "character"},
    ],
)
def test_a_vocab_txt_follows_its_settings_and_added_tokens(tmp_path, settings):
    write_vocab(tmp_path, **settings)
    update(tmp_path / "added_tokens.json", covid=len(PIECES.split()))
    ours = assert_as_at_home(tmp_path)
    assert ours.id_of("covid") in ours.encode(["xcovidy"])[0]
    assert ours.special_ids.isdisjoint(ours.encode(["one [SEP] two"])[0])
    assert ours.special_token_template(pair=True) == [2, None, 3, None, 3]
    assert fit_to_rows(ours, ours.size - 1).id_of("covid") is None


def test_a_python_class_is_stored_extended_and_exported(tmp_path):
    write_vocab(tmp_path, tokenizer_class="BertJapaneseTokenizer")
    ours = load_tokenizer(tmp_path).with_added_tokens(["covid"], ["<ja>"])
    (stored := tmp_path / "stored").mkdir()
    update(stored / "config.json", task="bert", settings={})
    ours.save(stored)
    again = load_tokenizer(stored)
    assert again.fingerprint == ours.fingerprint and again.id_of("<ja>") in again.special_ids
    assert again.id_of("covid") in again.encode(["xcovidy"])[0]
    update(tmp_path / "config.json", model_type="bert")
    write_hub_tokenizer(tmp_path, again)
    assert_as_at_home(tmp_path, again)
    update(stored / "tokenizer_config.json", mecab_kwargs={"mecab_option": "-u elsewhere"})
    with pytest.raises(seqmill.InputError, match="mecab_option can name any file"):
        load_tokenizer(stored)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bert", {"do_lower_case": False}),
        ("bert", {"clean_up_tokenization_spaces": True}),
        ("gpt2", {"add_prefix_space": True}),
        ("gpt2", {"clean_up_tokenization_spaces": True}),
        ("gpt2", {"added_tokens_decoder": {"300": COVID}}),
        ("t5", {"clean_up_tokenization_spaces": True}),
        ("marian", {"clean_up_tokenization_spaces": True, "added_tokens_decoder": {"60": COVID}}),
    ],
)
def test_settings_override_the_vocabularys_file(stock, tmp_path, name, settings):
    folder = stock(name, tmp_path)
    update(folder / "tokenizer_config.json", **settings)
    assert_as_at_home(folder, texts=[*TEXTS, "one . two"])


def test_without_transformers_a_contradicted_file_is_not_used(stock, tmp_path, monkeypatch):
    folder = stock("t5", tmp_path)
    expected = load_tokenizer(folder).encode(TEXTS)
    monkeypatch.setattr(hf_folder, "find_spec", lambda _: None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert load_tokenizer(folder).encode(TEXTS) == expected
    update(folder / "added_tokens.json", covid=99)
    with pytest.raises(seqmill.InputError, match="needs the `transformers` extra"):
        load_tokenizer(folder)


def test_a_stored_model_keeps_its_tokenizer_whatever_its_settings_say(stock, tmp_path):
    task = ModelFolder.open(stock("bert", tmp_path)).task
    write_description(tmp_path, "bert", task)
    update(tmp_path / "tokenizer_config.json", do_lower_case=False)
    assert load_tokenizer(tmp_path).encode(["ONE"]) == task.tokenizer.encode(["one"])


def write_sentencepiece(path, **options):
    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES + TEXTS),
        model_writer=content,
        minloglevel=2,
        hard_vocab_limit=False,
        character_coverage=1,
        **options,
    )
    path.write_bytes(content.getvalue())


@pytest.mark.parametrize(
    "settings",
    [{"legacy": True}, {"legacy": False, "add_bos_token": True}, {"add_prefix_space": False}],
)
def test_llamas_sentencepiece_model_follows_its_settings(tmp_path, settings):
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 320}
    write_sentencepiece(tmp_path / "tokenizer.model", **options)
    update(tmp_path / "config.json", model_type="llama")
    update(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **settings)
    ours = assert_as_at_home(tmp_path)
    start = hf.AutoTokenizer.from_pretrained(tmp_path)("")["input_ids"]
    assert ours.special_token_template() == [*start, None]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_deberta_embeds_from_its_spm_model_and_fills_no_mask_without_its_head(tmp_path):
    names = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    write_sentencepiece(tmp_path / "spm.model", vocab_size=60, **names, **ids)
    update(tmp_path / "tokenizer_config.json", do_lower_case=False, vocab_type="spm")
    config = hf.DebertaV2Config(vocab_size=70, relative_attention=True, **ENCODER)
    (theirs := hf.DebertaV2Model(config).eval()).save_pretrained(tmp_path)
    model = seqmill.load(tmp_path)
    assert_as_at_home(tmp_path, model._predictor.tokenizer)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path)
    with torch.no_grad():
        states = [theirs(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in TEXTS]
    assert_close(model.embed(TEXTS), torch.cat(states))
    with pytest.raises(seqmill.InputError, match="no head for masked tokens"):
        model.generate(["one [MASK]"])
    (tmp_path / "spm.model").unlink()
    with pytest.raises(seqmill.InputError, match="holds no tokenizer"):
        seqmill.load(tmp_path)


def test_an_added_token_without_a_row_is_spelt_out(stock, tmp_path):
    folder = stock("gpt2", tmp_path)
    before = seqmill.load(folder)
    theirs = hf.AutoTokenizer.from_pretrained(folder)
    theirs.add_tokens(["spare1", "spare2", "covid", "東京"])
    theirs.save_pretrained(folder)
    after = seqmill.load(folder)
    assert after._predictor.tokenizer.encode(["spare2"]) == [theirs.encode("spare2")]
    assert after.score(TEXTS, TEXTS) == before.score(TEXTS, TEXTS)


NEW = ["{", "}", "covid", "café", "\n", "，", "zwei eins", "東京😀"]
WITH_NEW = [
    "{one}",
    "one {two} covid zwei eins.",
    "covid onecovidtwo café cafés {{ }}",
    "one\ntwo \n eins，東京😀.",
]


@pytest.mark.parametrize("name", ["learnt", "t5", "nllb", "gpt2", "prefixed gpt2"])
def test_added_tokens_match_anywhere_and_keep_spaces_here_and_in_an_export(stock, tmp_path, name):
    if name == "learnt":
        before = learn_tokenizer(LINES, 300)
    else:
        folder = stock(name.split()[-1], tmp_path)
        if name.startswith("prefixed"):
            update(folder / "tokenizer_config.json", add_prefix_space=True)
        before = load_tokenizer(folder)
    ours = before.with_added_tokens([token for token in NEW if before.id_of(token) is None], [])
    encoded = ours.encode(WITH_NEW)
    prefix = " " if name.startswith("prefixed") else ""
    for text, ids in zip(WITH_NEW, encoded, strict=True):
        assert ours.decode(ids) in (text, prefix + text)
        assert all(ids.count(ours.id_of(token)) == text.count(token) for token in NEW)
    plain = ["one two.", "  eins   zwei"]
    assert ours.encode(plain) == before.encode(plain)
    if name == "learnt":
        theirs = tokenizers.Tokenizer.from_buffer(ours.content)
        assert [theirs.encode(text).ids for text in WITH_NEW] == encoded
        return
    framing = hf.AutoTokenizer.from_pretrained(folder)("one")["input_ids"]
    write_hub_tokenizer(folder, ours)
    assert_as_at_home(folder, ours, WITH_NEW)
    assert_as_at_home(folder, texts=WITH_NEW)
    assert hf.AutoTokenizer.from_pretrained(folder)("one")["input_ids"] == framing


@pytest.mark.parametrize(
    ("token", "message"),
    [("</s>", "is a special token"), ("<unk>", "is a special token"), ("é", "or a byte, as é")],
)
def test_a_token_that_cannot_be_added_is_refused(token, message):
    tokenizer = learn_tokenizer(LINES, 300)
    check_added_tokens(TokenizerSection(add_tokens=["{", "one"]), tokenizer)
    with pytest.raises(seqmill.InputError, match=message):
        check_added_tokens(TokenizerSection(add_tokens=[token]), tokenizer)


def test_sentencepiece_pieces_without_scores_only_number_shards(tmp_path):
    pieces = ["[UNK]", "▁안녕", "하세요", "▁one"]
    update(path := tmp_path / "kobert.vocab", idx_to_token=pieces)
    assert load_pieces(path) == pieces
    with pytest.raises(seqmill.InputError, match="without their scores"):
        load_tokenizer(path)
