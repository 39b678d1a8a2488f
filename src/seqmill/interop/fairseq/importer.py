"""`seqmill import fairseq`: a Transformer or ConvS2S checkpoint as a `seq2seq` model folder."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor

from seqmill.core.building import build_meta_model
from seqmill.core.model_folder import write_model
from seqmill.data.binarised import Binarised
from seqmill.data.tokenizers.dictionary import Dictionary
from seqmill.hub.families import FAIRSEQ, FAIRSEQ_SPARE_POSITIONS
from seqmill.hub.weights import their_names
from seqmill.interop.fairseq.checkpoint import read_checkpoint
from seqmill.interop.fairseq.fconv import fconv_config, fconv_weights
from seqmill.models.config import TransformerConfig
from seqmill.models.convs2s import ConvConfig
from seqmill.nn.blocks import Activation
from seqmill.recipe.parse import suggestion
from seqmill.recipe.section import Rate
from seqmill.tasks.seq2seq.task import Seq2Seq, Seq2SeqSettings
from seqmill.utils.errors import InputError
from seqmill.utils.files import check_new_folder
from seqmill.utils.messages import first_few, log

_SUPPORTED = r"transformer(_(?!lm|pointer|monotonic|unified|ulm|xl|from_pretrained).+)?"
_FCONV = r"fconv(_(?!lm|self_att).+)?"
_ACTIVATIONS: dict[str, Activation] = {"relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= {"gelu_accurate": "gelu_tanh", "gelu_fast": "gelu_tanh"}
_SOURCE, _TARGET = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
_OUTPUT = "decoder.output_projection.weight"
_OUTPUT_TOKENS = 200  # fairseq's --max-len-b.


class Settings(BaseModel):
    """What the weights cannot tell, with fairseq's defaults. These may be overridden."""

    arch: str = ""
    source_lang: str | None = None
    target_lang: str | None = None
    encoder_layers: str | int = ""  # An `fconv` has a list, as text.
    decoder_layers: str | int = ""
    encoder_attention_heads: PositiveInt = 8
    decoder_attention_heads: PositiveInt = 8
    encoder_normalize_before: bool = False
    decoder_normalize_before: bool = False
    activation_fn: str = "relu"
    no_scale_embedding: bool = False
    no_token_positional_embeddings: bool = False
    cross_self_attention: bool = False
    max_source_positions: PositiveInt = 1024
    max_target_positions: PositiveInt = 1024
    dropout: Rate = 0.1
    attention_dropout: Rate = 0.0
    activation_dropout: Rate = 0.0
    label_smoothing: Rate = 0.0


def import_fairseq(
    path: Path, dictionaries: Path, spm: Path | None, out: Path, overrides: Mapping[str, Any]
) -> None:
    check_new_folder(out)
    stored, weights = read_checkpoint(path)
    settings = _settings(stored, overrides, path)
    known = re.fullmatch(f"{_SUPPORTED}|{_FCONV}", settings.arch)
    if not known or not {_SOURCE, _TARGET} <= weights.keys():
        raise InputError(
            f"{path} has the architecture {settings.arch or '(unnamed)'}; only fairseq's "
            "encoder-decoder `transformer` and `fconv`, and their presets, can be imported"
        )
    try:
        config: TransformerConfig | ConvConfig
        if settings.arch.startswith("fconv"):
            layers = {x: str(getattr(settings, f"{x}_layers")) for x in ("encoder", "decoder")}
            longest = max(_side_lengths(settings, weights))
            config = fconv_config(layers, weights, longest, settings.dropout)
            depths = len(config.encoder), len(config.decoder)
        else:
            config = _config(settings, weights)
            depths = config.encoder_layers, config.decoder_layers
        tokenizer = _tokenizer(_dictionaries(settings, dictionaries), weights, spm)
        if tokenizer.source is not tokenizer:
            config = config.model_copy(update={"source_vocab_size": tokenizer.source.size})
        description = Seq2SeqSettings(
            transformer=config,
            smoothing=settings.label_smoothing,
            length_ratio=0,
            length_slack=_OUTPUT_TOKENS,
            side_lengths=_side_lengths(settings, weights),
        )
        task = Seq2Seq(description.model_dump(), tokenizer)
        converted = _convert(weights, task)
    except ValueError as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(f"{path} ({settings.arch}) cannot be imported: {reason}") from error
    write_model(out, "seq2seq", task, converted)
    log.info(
        f"Imported {settings.arch}: {depths[0]}+{depths[1]} layers of "
        f"width {config.width}, {sum(x.numel() for x in converted.values()):,} parameters. "
        f"The model in {out} takes {'raw text' if spm else 'text that is cut into its tokens'}"
    )


def _settings(stored: dict[str, Any], overrides: Mapping[str, Any], path: Path) -> Settings:
    overrides = {key.replace("-", "_"): value for key, value in overrides.items()}
    for key in overrides.keys() - Settings.model_fields.keys():
        hint = suggestion(key, Settings.model_fields)
        raise InputError(f"{key} cannot be overridden{hint or '; see docs/fairseq.md'}")
    older = {"arch": stored.get("_name", ""), "activation_dropout": stored.get("relu_dropout", 0)}
    try:
        return Settings.model_validate(older | stored | overrides)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {first['loc'][0]}={first['input']}: {first['msg']}") from error


def _config(settings: Settings, weights: dict[str, Tensor]) -> TransformerConfig:
    """The shape comes from the weights, which cannot be out of date."""
    for flag in ("no_token_positional_embeddings", "cross_self_attention"):
        if getattr(settings, flag):
            raise ValueError(f"{flag} is not supported")
    if settings.activation_fn not in _ACTIVATIONS:
        raise ValueError(f"activation_fn={settings.activation_fn} is not supported")

    def stack(side: str) -> dict[str, Any]:
        return {
            "embed_dim": weights[f"{side}.embed_tokens.weight"].shape[-1],
            "ffn_embed_dim": len(weights.get(f"{side}.layers.0.fc1.weight", ())),
            "attention_heads": getattr(settings, f"{side}_attention_heads"),
            "normalize_before": getattr(settings, f"{side}_normalize_before"),
            "learned_pos": f"{side}.embed_positions.weight" in weights,
        }

    def layers(side: str) -> int:
        return len({name.split(".")[2] for name in weights if name.startswith(f"{side}.layers.")})

    shape = stack("encoder")
    for name, value in stack("decoder").items():
        if value != shape[name]:
            raise ValueError(
                f"encoder_{name} is {shape[name]} and decoder_{name} is {value}; "
                "the two stacks must be alike"
            )
    if shape["embed_dim"] % shape["attention_heads"]:
        raise ValueError(f"{shape['attention_heads']} attention heads do not divide its width")
    joint = torch.equal(weights[_SOURCE], weights[_TARGET])
    return TransformerConfig(
        vocab_size=len(weights[_TARGET]),
        source_vocab_size=None if joint else len(weights[_SOURCE]),
        max_length=max(_side_lengths(settings, weights)),
        encoder_layers=layers("encoder"),
        decoder_layers=layers("decoder"),
        width=shape["embed_dim"],
        heads=shape["attention_heads"],
        ffn=shape["ffn_embed_dim"],
        norm_place="pre" if shape["normalize_before"] else "post",
        positions="learned" if shape["learned_pos"] else "sinusoidal",
        activation=_ACTIVATIONS[settings.activation_fn],
        tie_output=torch.equal(weights.get(_OUTPUT, weights[_TARGET]), weights[_TARGET]),
        scale_embedding=not settings.no_scale_embedding,
        embedding_norm="encoder.layernorm_embedding.weight" in weights,
        **settings.model_dump(include={"dropout", "attention_dropout", "activation_dropout"}),
    )


def _side_lengths(settings: Settings, weights: dict[str, Tensor]) -> tuple[int, int]:
    def least(side: str, limit: int) -> int:
        table = weights.get(f"{side}.embed_positions.weight")
        return limit if table is None else min(limit, len(table) - FAIRSEQ_SPARE_POSITIONS)

    source = least("encoder", settings.max_source_positions)
    return source, least("decoder", settings.max_target_positions)


def _dictionaries(settings: Settings, folder: Path) -> Sequence[Path]:
    """fairseq stores no languages unless it was given them, and reads them off the data's names."""
    present = sorted(folder.glob("dict*.txt"))
    if not present:
        raise InputError(f"--dict-dir {folder} holds no dict.LANGUAGE.txt")
    files = [folder / f"dict.{name}.txt" for name in (settings.source_lang, settings.target_lang)]
    if all(file.is_file() for file in files):
        return files
    unnamed = settings.source_lang is None and settings.target_lang is None
    if len({file.read_bytes() for file in present}) == 1:
        return present[:1] * 2
    for index in sorted(folder.glob("*.idx"))[:unnamed]:
        if data := Binarised.at("--dict-dir", folder, index.name.partition(".")[0]):
            return data.dictionaries
    raise InputError(
        f"--dict-dir {folder} holds {', '.join(file.name for file in present)}, and the checkpoint "
        f"has source_lang={settings.source_lang} target_lang={settings.target_lang}; add the "
        "right values to the command, in that form"
    )


def _tokenizer(files: Sequence[Path], weights: dict[str, Tensor], spm: Path | None) -> Dictionary:
    tokenizer = Dictionary.open(files[0], files[1], spm)
    for file, own, name in zip(
        files, (tokenizer.source, tokenizer), (_SOURCE, _TARGET), strict=True
    ):
        if own.size != len(weights[name]):
            raise InputError(
                f"{file} gives {own.size:,} symbols, the four markers included, but the checkpoint "
                f"has {len(weights[name]):,} in {name}; use the dictionary that it was trained "
                "with, and append any language tags that its task added"
            )
    return tokenizer


def _convert(weights: dict[str, Tensor], task: Seq2Seq) -> dict[str, Tensor]:
    """Every weight must find its place, or the model would silently be another."""
    wanted = build_meta_model(task).state_dict()
    if isinstance(task.config, ConvConfig):
        return fconv_weights(weights, wanted)
    sources = {ours: [own[0] for own in their_names(FAIRSEQ, ours)] for ours in wanted}
    used = {name for names in sources.values() for name in names}
    if spare := sorted(weights.keys() - used - {_SOURCE, _OUTPUT}):
        raise ValueError(f"it has parts that are not supported: {first_few(spare[:3], len(spare))}")
    if missing := sorted(used - weights.keys()):
        raise ValueError(f"it lacks {first_few(missing[:3], len(missing))}")
    converted = {}
    for ours, like in wanted.items():
        value = torch.cat([weights[name] for name in sources[ours]])
        if ours.endswith("positions.weight"):
            value = value[FAIRSEQ_SPARE_POSITIONS:][: len(like)]
            value = torch.cat((value, value.new_zeros(len(like) - len(value), *value.shape[1:])))
        if value.shape != like.shape:
            raise ValueError(f"{sources[ours][0]} does not have the shape of the other layers")
        converted[ours] = value
    return converted
