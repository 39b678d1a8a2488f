"""A folder in transformers' format, read as our Transformer if it can be and else adapted."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from seqmill.data.tokenizers.base import JsonTokenizer, Tokenizer, hf_tokenizer_settings
from seqmill.data.tokenizers.vocabulary import HF_TOKENIZER_FILES, load_tokenizer
from seqmill.hub.families import FAMILIES, Family
from seqmill.hub.settings import Settings, UnsupportedError, read_settings
from seqmill.hub.weights import StoredWeights, weight_files
from seqmill.models.config import TransformerConfig
from seqmill.models.hf_model import (
    AUTO_CLASSES,
    HeadKind,
    HfConfig,
    tied_names,
    transformers_config,
    without_code,
)
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.files import read_json
from seqmill.utils.messages import first_few, log

_USUAL_LENGTH, _NO_LIMIT = 1024, 10**7
_MAPPINGS: dict[HeadKind, str] = {
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "masked": "MASKED_LM",
    "causal": "CAUSAL_LM",
    "scoring": "SEQUENCE_CLASSIFICATION",
}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "num_labels": 1}


class Provenance(BaseModel):
    """The files that a model came with, from which an export gives it back in the same form."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    config: dict[str, Any]
    generation: dict[str, Any]

    def special_token_id(self, role: str) -> int | None:
        """An id that either file names, as `ROLE_token_id`."""
        values = (own.get(f"{role}_token_id") for own in (self.generation, self.config))
        return next((value for value in values if isinstance(value, int)), None)


@dataclass(frozen=True)
class Pretrained:
    location: str
    kind: HeadKind
    provenance: Provenance
    tokenizer: Tokenizer
    config: TransformerConfig | HfConfig
    has: Callable[[str], bool]  # Whether it has a weight, by our name.
    tensors: Callable[[Mapping[str, torch.Size]], Iterator[tuple[str, Tensor]]]


def open_pretrained(folder: Path, location: str, wanted: HeadKind | None = None) -> Pretrained:
    """`wanted` chooses among the heads that the model could have. Default: the one that it has."""
    settings, generation = read_json(folder / "config.json"), folder / "generation_config.json"
    if settings.get("quantization_config"):
        raise InputError(f"{location} is quantised; use the model that it was made from")
    provenance = Provenance(
        config=without_code(settings),
        generation=read_json(generation) if generation.is_file() else {},
    )
    family, claimed = FAMILIES.get(settings["model_type"]), _claimed_kind(settings)
    if family is not None and (claimed in (None, "scoring") or family.serves(claimed)):
        kind = next(x for x in (wanted, claimed, family.kind) if x and family.serves(x))
        try:
            return _native(folder, location, family, provenance, kind)
        except UnsupportedError as reason:
            log.info(f"{location} runs through transformers, since {reason}")
        except ValidationError as error:
            first = error.errors()[0]
            keys = "".join(f"{family.settings.get(str(key), key)}: " for key in first["loc"][:1])
            raise InputError(f"{folder / 'config.json'}: {keys}{first['msg']}") from error
    return _foreign(folder, location, provenance, wanted)


def scoring_labels(settings: Settings) -> int:
    """The outputs of its scoring head: one, or two whose difference is the score; else zero."""
    labels = len(settings.get("id2label") or range(settings.get("num_labels", 2)))
    name = (settings.get("architectures") or [""])[0]
    return labels if name.endswith("ForSequenceClassification") and labels <= 2 else 0


def _claimed_kind(settings: Settings) -> HeadKind | None:
    name = (settings.get("architectures") or [""])[0]
    if name.endswith(("ForCausalLM", "LMHeadModel")):
        return "causal"
    if scoring_labels(settings):
        return "scoring"
    return "masked" if name.endswith("ForMaskedLM") else None


def _native(
    folder: Path, location: str, family: Family, provenance: Provenance, kind: HeadKind
) -> Pretrained:
    config = read_settings(family, provenance.config)
    weights = StoredWeights(folder, family, location)
    changes: Settings = {"attention_dropout": 0.0}  # It would take the slow path.
    if family.kind == "masked":
        changes["output_bias"] = kind == "masked" and weights.has("heads.dense.weight")
        changes["tie_output"] = config.tie_output or not changes["output_bias"]
    elif weights.has("logits.bias"):
        changes["output_bias"] = bool(weights.get("logits.bias").any())
    if not config.tie_output and weights.has("source_embedding.weight"):
        source = weights.get("source_embedding.weight")
        if not torch.equal(source, weights.get("embedding.weight")):
            changes["source_vocab_size"] = len(source)
    config, tokenizer = config.model_copy(update=changes), _tokenizer(folder, location, provenance)

    def has(name: str) -> bool:
        ranks = scoring_labels(provenance.config) or not name.startswith("heads.score")
        return bool(ranks) and weights.has(name)

    def tensors(shapes: Mapping[str, torch.Size]) -> Iterator[tuple[str, Tensor]]:
        return weights.each(
            {n: x for n, x in shapes.items() if has(n) or not n.startswith("heads.")}
        )

    return Pretrained(location, kind, provenance, tokenizer, config, has, tensors)


def _foreign(
    folder: Path, location: str, provenance: Provenance, wanted: HeadKind | None
) -> Pretrained:
    name = provenance.config["model_type"]
    hf = require("transformers", f"{location}, a {name} model,", "transformers")
    if name not in hf.CONFIG_MAPPING:
        raise InputError(
            f"{location} is a {name} model, which transformers {hf.__version__} does not have; "
            "code that comes with a model is never run"
        )
    kinds: list[HeadKind] = [x for x in _MAPPINGS if _has_head(name, x)]
    if "masked" not in kinds:  # A pair of texts is framed as an encoder takes it.
        kinds = [x for x in kinds if x != "scoring"]
    if not kinds:
        raise InputError(f"{location} is a {name} model, which has no language-modelling head")
    claimed = _claimed_kind(provenance.config)
    kind = claimed if claimed in kinds else kinds[0]
    if "scoring" in (kind, wanted) and kinds[0] == "masked" and wanted in kinds:
        kind = wanted
    settings = provenance.config
    if kind == "scoring" and not scoring_labels(settings):
        settings = settings | ONE_LABEL
    weight_files(folder, location)
    tokenizer, level = _tokenizer(folder, location, provenance), hf.logging.get_verbosity()
    hf.logging.set_verbosity_error()
    try:
        model, report = getattr(hf, AUTO_CLASSES[kind]).from_pretrained(
            folder,
            config=transformers_config(settings),
            dtype=torch.float32,
            trust_remote_code=False,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:  # It has no class of its own for a bad folder.
        raise InputError(f"transformers cannot load {location}: {error}") from error
    finally:
        hf.logging.set_verbosity(level)
    absent = set(report["missing_keys"])
    for key, found, needed in sorted(report["mismatched_keys"]):
        if settings is provenance.config or "classifier" not in key:
            raise InputError(
                f"{location} does not fit its config.json: {key} gives the shape {list(found)} "
                f"where {list(needed)} is needed"
            )
        absent.add(key)
    if absent and kind != "scoring":
        log.warning(
            f"{location} lacks {first_few(sorted(absent)[:2], len(absent))}; these are random"
        )

    text = model.config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    usual = hf_tokenizer_settings(tokenizer.hf_tokenizer_files).get("model_max_length", _NO_LIMIT)
    limit = min(usual, positions if positions and positions > 0 else _NO_LIMIT)
    config = HfConfig(
        kind=kind,
        library=settings,
        vocab_size=text.vocab_size,
        max_length=limit if limit < _NO_LIMIT else _USUAL_LENGTH,
        bounded=bool(positions),
        width=text.hidden_size,
        tied=tied_names(model),
    )

    def tensors(shapes: Mapping[str, torch.Size]) -> Iterator[tuple[str, Tensor]]:
        state = model.state_dict(prefix="inner.")
        return ((key, state[key]) for key in shapes if key.removeprefix("inner.") not in absent)

    return Pretrained(location, kind, provenance, tokenizer, config, lambda _: False, tensors)


def _has_head(model_type: str, kind: HeadKind) -> bool:
    auto = require("transformers.models.auto.modeling_auto", "it", "transformers")
    return model_type in getattr(auto, f"MODEL_FOR_{_MAPPINGS[kind]}_MAPPING_NAMES")


def _tokenizer(folder: Path, location: str, provenance: Provenance) -> Tokenizer:
    """transformers converts the older kinds of file, if it is installed."""
    if (
        not any(folder.glob("*[tT]okeniz*"))
        and not any(folder.glob("vocab.*"))
        and not any(folder.glob("*.model"))
    ):
        raise InputError(f"{location} holds no tokenizer; copy its tokenizer.json there")
    older = ("merges.txt", "spiece.model", "tokenizer.model", "sentencepiece.bpe.model")
    ours = (JsonTokenizer.filename, "vocab.txt")
    if provenance.config["model_type"] in ("m2m_100", "marian"):
        ours += ("vocab.json",)  # type: ignore[assignment]
    if any((folder / name).is_file() for name in ours) or not any(
        (folder / x).is_file() for x in older
    ):
        return load_tokenizer(folder)
    hf = require("transformers", f"{location}, which has no tokenizer.json,", "transformers")
    try:
        converted = hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        content = converted.backend_tokenizer.to_str().encode()
    except Exception as error:
        raise InputError(f"the tokenizer of {location} cannot become a tokenizer.json") from error
    return JsonTokenizer(
        content,
        {x: (folder / x).read_bytes() for x in HF_TOKENIZER_FILES if (folder / x).is_file()},
    )
