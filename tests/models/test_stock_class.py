"""The default architecture is transformers' M2M100, which CTranslate2 converts."""

from pathlib import Path

import pytest
import torch
from support import number_pairs, pack, weights
from torch.nn.utils.rnn import pad_sequence

import seqmill
from seqmill.tasks.folder import ModelFolder

PAIRS = number_pairs(20, 5)
NAMES = {
    "blocks": "layers",
    "attention.layer.out": "self_attn.out_proj",
    "attention.layer": "self_attn",
    "attention.norm": "self_attn_layer_norm",
    "cross.layer.out": "encoder_attn.out_proj",
    "cross.layer": "encoder_attn",
    "cross.norm": "encoder_attn_layer_norm",
    "ffn.layer.up": "fc1",
    "ffn.layer.out": "fc2",
    "ffn.norm": "final_layer_norm",
    "coder.norm": "coder.layer_norm",
    "embedding": "shared",
}


@pytest.fixture(scope="module")
def folder(trained):
    return ModelFolder.open(trained["out"])


@pytest.fixture(scope="module")
def stock(folder):
    from transformers import M2M100Config, M2M100ForConditionalGeneration

    ours = folder.task.config
    sizes = {"layers": ours.encoder_layers, "attention_heads": ours.heads, "ffn_dim": ours.ffn}
    config = M2M100Config(
        vocab_size=ours.vocab_size,
        d_model=ours.width,
        max_position_embeddings=ours.max_length,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
    )
    model = M2M100ForConditionalGeneration(config).eval()
    state = {}
    for name, value in weights(folder.path).items():
        for old, new in NAMES.items():
            name = name.replace(old, new)
        stem, layer, kind = f"model.{name}".rsplit(".", 2)
        if layer in ("qkv", "kv", "q"):
            for letter, part in zip(layer, value.chunk(len(layer)), strict=True):
                state[f"{stem}.{letter}_proj.{kind}"] = part
        else:
            state[f"model.{name}"] = value
    for tied in ("model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head"):
        state[f"{tied}.weight"] = state["model.shared.weight"]
    model.load_state_dict(state)
    return model


@torch.no_grad()
def test_logits_equal_m2m100s(folder, stock):
    model = folder.task.build_model().eval()
    folder.load_weights(model)
    sources, targets = (folder.task.tokenizer.encode(side) for side in zip(*PAIRS, strict=True))
    sources, targets = [[*ids, 2] for ids in sources], [[2, *ids] for ids in targets]
    ours = model.decode(*pack(targets), model.encode(*pack(sources))) @ model.output_weight.T

    source, target = (
        pad_sequence([torch.tensor(ids) for ids in side], batch_first=True, padding_value=1)
        for side in (sources, targets)
    )
    theirs = stock(input_ids=source, attention_mask=source != 1, decoder_input_ids=target).logits
    torch.testing.assert_close(ours, theirs[target != 1], atol=1e-4, rtol=0)


def test_ctranslate2_converts_it_and_translates_alike(trained, folder, stock, tmp_path):
    import ctranslate2
    from transformers import PreTrainedTokenizerFast

    markers = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    file = str(Path(folder.path, "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=file, **markers)
    stock.save_pretrained(tmp_path / "stock")
    tokenizer.save_pretrained(tmp_path / "stock")
    converter = ctranslate2.converters.TransformersConverter(str(tmp_path / "stock"))
    translator = ctranslate2.Translator(converter.convert(str(tmp_path / "converted")))

    sources = [source for source, _ in PAIRS]
    pieces = [[*tokenizer.tokenize(source), "</s>"] for source in sources]
    results = translator.translate_batch(pieces, beam_size=1)
    theirs = [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]
    assert seqmill.load(trained["out"]).generate(sources, beam=1) == theirs
