"""`seqmill import fairseq`: turning a Transformer or ConvS2S checkpoint into a model folder."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from seqmill.core.building import build_meta_model
from seqmill.core.model_folder import write_model
from seqmill.data.binarised import BinarisedCorpus
from seqmill.data.tokenizers.dictionary import Dictionary
from seqmill.interop.fairseq.checkpoint import SOURCE_EMBEDDING, TARGET_EMBEDDING, read_checkpoint
from seqmill.interop.fairseq.fconv import fconv_config, fconv_weights
from seqmill.interop.fairseq.settings import FairseqSettings, resolve_settings
from seqmill.interop.fairseq.transformer import transformer_config, transformer_weights
from seqmill.models.config import TransformerConfig
from seqmill.models.convs2s import ConvConfig
from seqmill.tasks.seq2seq.settings import Seq2SeqSettings
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.utils.errors import InputError
from seqmill.utils.files import check_new_folder
from seqmill.utils.messages import log

# These match each architecture and its presets, but not the other models that share its prefix.
_TRANSFORMER_ARCH = re.compile(
    r"transformer(_(?!lm|pointer|monotonic|unified|ulm|xl|from_pretrained).+)?"
)
_FCONV_ARCH = re.compile(r"fconv(_(?!lm|self_att).+)?")
_MAX_OUTPUT_TOKENS = 200  # This is the default of fairseq's --max-len-b.


def import_fairseq(
    path: Path, dictionaries: Path, spm: Path | None, out: Path, overrides: Mapping[str, Any]
) -> None:
    """Write a new `seq2seq` model folder at `out`, from the checkpoint at `path`.

    `dictionaries` is the folder of its `dict.LANGUAGE.txt` files. With `spm`, a SentencePiece
    model, the result takes raw text. `overrides` replace settings that the checkpoint stores.
    """
    check_new_folder(out)
    stored, weights = read_checkpoint(path)
    settings = resolve_settings(stored, overrides, path)
    is_fconv = bool(_FCONV_ARCH.fullmatch(settings.arch))
    is_supported = is_fconv or _TRANSFORMER_ARCH.fullmatch(settings.arch)
    if not is_supported or SOURCE_EMBEDDING not in weights or TARGET_EMBEDDING not in weights:
        raise InputError(
            f"{path} has the architecture {settings.arch or '(unnamed)'}; only fairseq's "
            "encoder-decoder `transformer` and `fconv`, and their presets, can be imported"
        )
    try:
        config = (fconv_config if is_fconv else transformer_config)(settings, weights)
        tokenizer = _open_tokenizer(_find_dictionaries(settings, dictionaries), weights, spm)
        task = _build_task(config, settings, weights, tokenizer)
        shapes = {name: value.shape for name, value in build_meta_model(task).state_dict().items()}
        state = (fconv_weights if is_fconv else transformer_weights)(weights, shapes)
    except ValueError as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(f"{path} ({settings.arch}) cannot be imported: {reason}") from error
    write_model(out, "seq2seq", task, state)
    parameters = sum(value.numel() for value in state.values())
    log.info(
        f"Imported {settings.arch}: {_describe_shape(config)}, {parameters:,} parameters. "
        f"The model in {out} takes {'raw text' if spm else 'text that is cut into its tokens'}"
    )


def _build_task(
    config: TransformerConfig | ConvConfig,
    settings: FairseqSettings,
    weights: Mapping[str, Tensor],
    tokenizer: Dictionary,
) -> Seq2Seq:
    """Return the task of an imported model, which limits its outputs as fairseq does."""
    if tokenizer.source is not tokenizer:
        config = config.model_copy(update={"source_vocab_size": tokenizer.source.size})
    task_settings = Seq2SeqSettings(
        transformer=config,
        smoothing=settings.label_smoothing,
        length_ratio=0,
        length_slack=_MAX_OUTPUT_TOKENS,
        side_lengths=settings.side_lengths(weights),
    )
    return Seq2Seq(task_settings.model_dump(), tokenizer)


def _find_dictionaries(settings: FairseqSettings, folder: Path) -> Sequence[Path]:
    """Return the source's dictionary and the target's, from among those in a folder."""
    present = sorted(folder.glob("dict*.txt"))
    if not present:
        raise InputError(f"--dict-dir {folder} holds no dict.LANGUAGE.txt")
    languages = (settings.source_lang, settings.target_lang)
    named = [folder / f"dict.{language}.txt" for language in languages]
    if all(file.is_file() for file in named):
        return named
    if len({file.read_bytes() for file in present}) == 1:
        return [present[0], present[0]]
    # fairseq stores no languages unless it was given them, and reads them off the data's names.
    indexes = sorted(folder.glob("*.idx"))
    if languages == (None, None) and indexes:
        split = indexes[0].name.partition(".")[0]
        if data := BinarisedCorpus.at("--dict-dir", folder, split):
            return data.dictionaries
    raise InputError(
        f"--dict-dir {folder} holds {', '.join(file.name for file in present)}, and the checkpoint "
        f"has source_lang={settings.source_lang} target_lang={settings.target_lang}; add the "
        "right values to the command, in that form"
    )


def _open_tokenizer(
    dictionaries: Sequence[Path], weights: Mapping[str, Tensor], spm: Path | None
) -> Dictionary:
    """Return the tokenizer of two dictionaries, and raise unless they fit the embeddings."""
    source_file, target_file = dictionaries
    tokenizer = Dictionary.open(source_file, target_file, spm)
    for file, size, embedding in (
        (source_file, tokenizer.source.size, SOURCE_EMBEDDING),
        (target_file, tokenizer.size, TARGET_EMBEDDING),
    ):
        if size != len(weights[embedding]):
            raise InputError(
                f"{file} gives {size:,} symbols, the four special tokens included, but the "
                f"checkpoint has {len(weights[embedding]):,} in {embedding}; use the dictionary "
                "that it was trained with, and append any language tags that its task added"
            )
    return tokenizer


def _describe_shape(config: TransformerConfig | ConvConfig) -> str:
    """Return a phrase such as `6+6 layers of width 512`."""
    if isinstance(config, ConvConfig):
        return f"{len(config.encoder)}+{len(config.decoder)} layers of width {config.width}"
    return f"{config.encoder_layers}+{config.decoder_layers} layers of width {config.width}"
