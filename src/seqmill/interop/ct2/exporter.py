"""Exporting encoder-decoders and language models to CTranslate2, in fp32 or with int8 weights.

seqmill describes its own encoder-decoder directly. Any other model goes through an export to
transformers, and CTranslate2's converter.
"""

import copy
import json
import shutil
import tempfile
import warnings
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.hub.generation import HubGeneration
from seqmill.interop.base import GeneratorExporter, distinct_pieces
from seqmill.interop.ct2.card import call_code, search_arguments, tokenizer_code
from seqmill.interop.ct2.spec import build_spec
from seqmill.interop.hf.base import TransformersExporter
from seqmill.interop.hf.generators import CausalLmExporter, Seq2SeqExporter
from seqmill.models.config import TransformerConfig
from seqmill.models.hf_model import quiet_transformers
from seqmill.tasks.causal_lm.task import CausalLm
from seqmill.tasks.common.hub_search import least_new_tokens, most_new_tokens
from seqmill.tasks.common.transformer import HubTransformerTask
from seqmill.tasks.seq2seq.predictor import Seq2SeqPredictor
from seqmill.utils.errors import InputError
from seqmill.utils.extras import require
from seqmill.utils.files import read_json, write_json
from seqmill.utils.hardware import keeping_threads


class Ctranslate2ModelExporter(GeneratorExporter):
    """What the exports of encoder-decoders and of language models to CTranslate2 share."""

    library = "CTranslate2"
    _runner_class: ClassVar[str]  # The name of CTranslate2's class for such a model.

    def __init__(self, task: HubTransformerTask, model: Any, int8: bool = False) -> None:
        super().__init__(task, model)
        self._ct2 = require("ctranslate2", "this export", "ctranslate2")
        self.exact = not int8
        self._quantisation = "int8" if int8 else None
        self._code = tokenizer_code(self.tokenizer)
        self._pieces = distinct_pieces(self.tokenizer, task.config.vocab_size)
        self._id_of_piece = {piece: index for index, piece in enumerate(self._pieces)}
        self._banned_sequences = [[self._pieces[token]] for token in self._banned_ids]
        settings = {"eos_token_id": self.tokenizer.eos} | self._search_settings
        self._generation = HubGeneration.model_validate(settings)

    def write(self, folder: Path) -> None:
        """Write the model into `folder`, beside the files of its tokenizer that the card reads."""
        self._write_model(folder)
        for name in self._code.files:
            (folder / name).write_bytes(self.tokenizer.files[name])

    def reload(self, folder: Path, compute_type: str = "float32") -> None:
        """Load the export on the CPU, to compute in `compute_type` however it was stored."""
        with keeping_threads():
            runner_class = getattr(self._ct2, self._runner_class)
            self._runner = runner_class(str(folder), "cpu", compute_type=compute_type)

    @abstractmethod
    def _write_model(self, folder: Path) -> None:
        """Write the weights, the vocabulary and the config in CTranslate2's formats."""

    def _convert(self, source: TransformersExporter, folder: Path) -> None:
        """Write the model by way of transformers, with the vocabulary as seqmill spells it."""
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source.write(Path(scratch))
            converted = Path(scratch, "converted")
            try:
                with quiet_transformers(), warnings.catch_warnings(action="ignore"):
                    self._name_spare_rows(scratch)
                    converter = self._ct2.converters.TransformersConverter(scratch)
                    converter.convert(str(converted), quantization=self._quantisation)
            except (ValueError, KeyError, NotImplementedError) as error:
                reason = str(error).partition(" (supported")[0]
                raise InputError(f"CTranslate2 cannot convert this model: {reason}") from error
            for file in converted.iterdir():
                shutil.move(file, folder)
        for file in folder.glob("*vocabulary.json"):
            rows = len(json.loads(file.read_bytes()))
            file.write_text(json.dumps(self._pieces[:rows]), "utf-8")

    def _name_spare_rows(self, exported: str) -> None:
        """Give a transformers folder a token for every row of its table, as the converter needs."""
        if names := self._pieces[self.tokenizer.size :]:
            hf = require("transformers", "this export", "transformers")
            tokenizer = hf.AutoTokenizer.from_pretrained(exported, trust_remote_code=False)
            tokenizer.add_tokens(names)
            tokenizer.save_pretrained(exported)

    def _special_tokens(self) -> dict[str, Any]:
        """Return the keys of CTranslate2's config that name the special tokens."""
        tokenizer = self.tokenizer
        # CTranslate2 adds an unknown token of its own to a vocabulary that lacks the one named.
        unk = min(tokenizer.special_ids) if tokenizer.unk is None else tokenizer.unk
        return {"eos_token": self._pieces[tokenizer.eos], "unk_token": self._pieces[unk]}


class Ctranslate2Exporter(Ctranslate2ModelExporter):
    """The export of an encoder-decoder, which adds any source tag and the EOS token itself."""

    _runner_class = "Translator"
    _predictor: Seq2SeqPredictor

    def __init__(self, task: HubTransformerTask, model: Any, int8: bool = False) -> None:
        super().__init__(task, model, int8)
        self._template = self._predictor.template(self._options)
        self._target_tags = [self._pieces[token] for token in self._template.prompt[1:]]
        self._in_transformers = None
        if not isinstance(task.config, TransformerConfig):
            self._in_transformers = Seq2SeqExporter(task, model)

    def usage(self) -> str:
        """Return Python for the model card, which sets `output` from `text` and `folder`."""
        generation = self._generation
        arguments = search_arguments(generation, self._pieces) | {
            "max_input_length": 0,
            "min_decoding_length": least_new_tokens(generation, GenerationOptions(), 1),
            "max_decoding_length": most_new_tokens(generation, GenerationOptions(), 1, 1)
            - bool(generation.forced_eos_token_id),
        }
        after_tag = ""
        if generation.forced_bos_token_id is not None:
            arguments["target_prefix"] = [[self._pieces[generation.forced_bos_token_id]]]
            after_tag = "[1:]"
        prefix = self._template.prefix
        return (
            f"import ctranslate2\n{self._code.setup}"
            "translator = ctranslate2.Translator(folder)\n"
            f"pieces = {self._code.split.format(f'{prefix!r} + text' if prefix else 'text')}\n"
            f"{call_code('translator.translate_batch', arguments)}"
            f"best = results[0].hypotheses[0]{after_tag}\n"
            f"output = {self._code.join}\n"
        )

    def _write_model(self, folder: Path) -> None:
        """Save the model as a `TransformerSpec`, which frames a source as seqmill does."""
        source_rows = getattr(self.task.config, "source_vocab_size", None) or len(self._pieces)
        source_pieces = distinct_pieces(self.tokenizer.source, source_rows)
        tag = self._template.source_tag
        framing = self._special_tokens() | {
            "add_source_bos": tag is not None,
            "bos_token": source_pieces[self.tokenizer.source.eos if tag is None else tag],
            "add_source_eos": True,
        }
        if self._in_transformers:
            self._convert(self._in_transformers, folder)
        else:
            # CTranslate2 quantises in place.
            spec = build_spec(self._ct2.specs, copy.deepcopy(self.model).requires_grad_(False))
            spec.config.decoder_start_token = self._pieces[self._template.start]
            spec.register_source_vocabulary(source_pieces)
            spec.register_target_vocabulary(self._pieces)
            spec.validate()
            spec.optimize(quantization=self._quantisation)
            spec.save(str(folder))
        write_json(folder / "config.json", read_json(folder / "config.json") | framing)

    def _exported_log_probs(self, text: str, target: list[int]) -> list[float]:
        """Return CTranslate2's log-probability of each target token, given the source text."""
        target_pieces = [*self._target_tags, *(self._pieces[token] for token in target)]
        (result,) = self._runner.score_batch(
            [self._source_pieces(text)], [target_pieces], max_input_length=0
        )
        return list(result.log_probs[len(self._target_tags) :])

    def _exported_greedy(self, text: str, limit: int) -> list[int]:
        """Return the ids of CTranslate2's greedy translation, of at most `limit` tokens."""
        tags = self._target_tags
        (result,) = self._runner.translate_batch(
            [self._source_pieces(text)],
            [tags] if tags else None,
            beam_size=1,
            max_input_length=0,
            min_decoding_length=len(tags) + 1,
            max_decoding_length=len(tags) + limit,
            suppress_sequences=self._banned_sequences,
        )
        return [self._id_of_piece[piece] for piece in result.hypotheses[0][len(tags) :]]

    def _source_pieces(self, text: str) -> list[str]:
        """Return the pieces of a source, after any prefix."""
        return self.tokenizer.source.split(self._template.with_prefix(text))


class Ctranslate2LmExporter(Ctranslate2ModelExporter):
    """The export of a causal language model, for CTranslate2's `Generator`."""

    _runner_class = "Generator"
    task: CausalLm

    def __init__(self, task: HubTransformerTask, model: Any, int8: bool = False) -> None:
        super().__init__(task, model, int8)
        self._in_transformers = CausalLmExporter(task, model)
        self._start = [self._pieces[task.stored.start]] if task.stored.starts_prompts else []
        if task.stored.chats and not isinstance(self.tokenizer, JsonTokenizer):
            raise ValueError("its chat template needs transformers; export it to that library")

    def usage(self) -> str:
        """Return Python for the model card, which sets `output` from `text` and `folder`."""
        generation = self._generation
        arguments = search_arguments(generation, self._pieces) | {
            "include_prompt_in_result": False,
            "min_length": generation.min_new_tokens or 0,
        }
        limit = generation.max_new_tokens or f"{generation.max_length} - len(pieces)"
        if self.task.stored.chats:
            before, after = self.task.chat.around_a_question()
            arguments["end_token"] = [self._pieces[token] for token in generation.eos_token_id]
            prompt = self._code.split.format(f"{before!r} + text + {after!r}")
            return (
                f"import ctranslate2\n{self._code.setup}"
                "tokenizer.encode_special_tokens = False  # The chat template writes them.\n"
                "generator = ctranslate2.Generator(folder)\n"
                f"pieces = {prompt}\n"
                f"{call_code('generator.generate_batch', arguments, f'max_length={limit}')}"
                "best = results[0].sequences[0]\n"
                f"output = {self._code.join}.strip()\n"
            )
        start = f"{self._start!r} + " if self._start else ""
        return (
            f"import ctranslate2\n{self._code.setup}"
            "generator = ctranslate2.Generator(folder)\n"
            f"prompt = {self._code.split.format('text')}\n"
            f"pieces = {start}prompt\n"
            f"{call_code('generator.generate_batch', arguments, f'max_length={limit}')}"
            "best = prompt + results[0].sequences[0]\n"
            f"output = {self._code.join}\n"
        )

    def _write_model(self, folder: Path) -> None:
        """Convert the model's export to transformers, and name its special tokens."""
        self._convert(self._in_transformers, folder)
        tokens = self._special_tokens() | {"bos_token": self._pieces[self.task.stored.start]}
        write_json(folder / "config.json", read_json(folder / "config.json") | tokens)

    def _exported_log_probs(self, text: str, target: list[int]) -> list[float]:
        """Return CTranslate2's log-probabilities of the target and EOS after the prompt text."""
        ending = [self._pieces[token] for token in (*target, self.tokenizer.eos)]
        pieces = [*self._start, *self.tokenizer.split(text), *ending]
        (result,) = self._runner.score_batch([pieces], max_input_length=0)
        return list(result.log_probs[-len(ending) :])

    def _exported_greedy(self, text: str, limit: int) -> list[int]:
        """Return the ids with which CTranslate2 greedily continues a prompt."""
        (result,) = self._runner.generate_batch(
            [[*self._start, *self.tokenizer.split(text)]],
            min_length=1,
            max_length=limit,
            include_prompt_in_result=False,
            suppress_sequences=self._banned_sequences,
        )
        return list(result.sequences_ids[0])
