"""The transformers classes that our Transformer can be, as tables that serve both directions.

In a table of weights, ours are on the left. `#` is a block's number. Theirs are under the
family's prefix unless they begin with `/`. `{a,b}` are stacked to make one of ours, and `a|b` are
names for one tensor.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from seqmill.models.hf_model import HeadKind


@dataclass(frozen=True)
class Family:
    stock_class: str
    kind: HeadKind
    prefix: str
    fixed: dict[str, Any]  # Our settings that it has no choice of.
    settings: dict[str, str]  # From ours to its own; `a,b` must be equal.
    weights: dict[str, str]
    defaults: dict[str, Any] = field(default_factory=dict)  # Of its settings.
    required: dict[str, Any] = field(
        default_factory=dict
    )  # Its settings that we have no choice of.
    spare_positions: int = 0  # Unused rows at the start of its table of positions.
    window: tuple[str, int] | None = None  # Its setting that limits attention, with the default.
    exported: dict[str, Any] = field(default_factory=dict)  # What else a new model's settings say.
    transposed: bool = False  # Whether its blocks keep their matrices as `[in, out]`.

    def serves(self, kind: HeadKind) -> bool:
        return kind == self.kind or (kind, self.kind) == ("scoring", "masked")


def _blocks(stack: str, theirs: str, parts: dict[str, str]) -> dict[str, str]:
    return {f"{stack}.blocks.#.{ours}": f"{theirs}.#.{name}" for ours, name in parts.items()}


_COMMON = {"vocab_size": "vocab_size", "tie_output": "tie_word_embeddings"}
_SHAPE = _COMMON | {
    "max_length": "max_position_embeddings",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
    "activation": "hidden_act",
}

_EMBEDDINGS = {
    "embedding": "embeddings.word_embeddings",
    "encoder.positions": "embeddings.position_embeddings",
    "encoder.segments": "embeddings.token_type_embeddings",
    "encoder.embedding_norm": "embeddings.LayerNorm",
}
_BERT_BLOCK = {
    "attention.layer.qkv": "attention.self.{query,key,value}",
    "attention.layer.out": "attention.output.dense",
    "attention.norm": "attention.output.LayerNorm",
    "ffn.layer.up": "intermediate.dense",
    "ffn.layer.out": "output.dense",
    "ffn.norm": "output.LayerNorm",
}
_BERT_TRUNK = _EMBEDDINGS | _blocks("encoder", "encoder.layer", _BERT_BLOCK)
_BERT = Family(
    "BertForMaskedLM",
    "masked",
    "bert.",
    fixed={
        "decoder_layers": 0,
        "norm_place": "post",
        "positions": "learned",
        "scale_embedding": False,
        "embedding_norm": True,
    },
    settings=_SHAPE
    | {
        "encoder_layers": "num_hidden_layers",
        "segments": "type_vocab_size",
        "norm_eps": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    weights=_BERT_TRUNK
    | {
        "heads.dense": "/cls.predictions.transform.dense",
        "heads.norm": "/cls.predictions.transform.LayerNorm",
        "output": "/cls.predictions.decoder",
        "logits": "/cls.predictions.decoder|/cls.predictions",
        "heads.pooler": "pooler.dense",
        "heads.next_sentence": "/cls.seq_relationship",
        "heads.score": "/classifier",
    },
    defaults={"layer_norm_eps": 1e-12, "type_vocab_size": 2, "hidden_act": "gelu"},
    required={"position_embedding_type": "absolute", "is_decoder": False},
)
_ROBERTA = replace(
    _BERT,
    stock_class="RobertaForMaskedLM",
    prefix="roberta.",
    weights=_BERT_TRUNK
    | {
        "heads.dense": "/lm_head.dense",
        "heads.norm": "/lm_head.layer_norm",
        "output": "/lm_head.decoder",
        "logits": "/lm_head.decoder|/lm_head",
        "heads.pooler": "/classifier.dense",
        "heads.score": "/classifier.out_proj",
    },
    required=_BERT.required | {"pad_token_id": 1, "hidden_act": "gelu"},
    spare_positions=2,
)
_DISTILBERT_BLOCK = {
    "attention.layer.qkv": "attention.{q,k,v}_lin",
    "attention.layer.out": "attention.out_lin",
    "attention.norm": "sa_layer_norm",
    "ffn.layer.up": "ffn.lin1",
    "ffn.layer.out": "ffn.lin2",
    "ffn.norm": "output_layer_norm",
}
_DISTILBERT = Family(
    "DistilBertForMaskedLM",
    "masked",
    "distilbert.",
    fixed=_BERT.fixed | {"norm_eps": 1e-12},
    settings=_SHAPE
    | {"encoder_layers": "n_layers", "width": "dim", "heads": "n_heads", "ffn": "hidden_dim"}
    | {name: name for name in ("activation", "dropout", "attention_dropout")},
    weights=_EMBEDDINGS
    | _blocks("encoder", "transformer.layer", _DISTILBERT_BLOCK)
    | {
        "heads.dense": "/vocab_transform",
        "heads.norm": "/vocab_layer_norm",
        "output": "/vocab_projector",
        "logits": "/vocab_projector",
        "heads.pooler": "/pre_classifier",
        "heads.score": "/classifier",
    },
    defaults={"activation": "gelu"},
)

_GPT2_BLOCK = {
    "attention.norm": "ln_1",
    "attention.layer.qkv": "attn.c_attn",
    "attention.layer.out": "attn.c_proj",
    "ffn.norm": "ln_2",
    "ffn.layer.up": "mlp.c_fc",
    "ffn.layer.out": "mlp.c_proj",
}
_GPT2 = Family(
    "GPT2LMHeadModel",
    "causal",
    "transformer.",
    fixed={"encoder_layers": 0, "positions": "learned", "scale_embedding": False},
    settings=_COMMON
    | {
        "max_length": "n_positions",
        "decoder_layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "ffn": "n_inner",
        "activation": "activation_function",
        "norm_eps": "layer_norm_epsilon",
        "dropout": "resid_pdrop,embd_pdrop",
        "attention_dropout": "attn_pdrop",
    },
    weights={"embedding": "wte", "decoder.positions": "wpe", "decoder.norm": "ln_f"}
    | _blocks("decoder", "h", _GPT2_BLOCK)
    | {"output": "/lm_head"},
    defaults={"activation_function": "gelu_new"},
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    transposed=True,
)

_LLAMA_BLOCK = {
    "attention.norm": "input_layernorm",
    "attention.layer.qkv": "self_attn.{q,k,v}_proj",
    "attention.layer.out": "self_attn.o_proj",
    "ffn.norm": "post_attention_layernorm",
    "ffn.layer.up": "mlp.{gate,up}_proj",
    "ffn.layer.out": "mlp.down_proj",
}
_MISTRAL = Family(
    "MistralForCausalLM",
    "causal",
    "model.",
    fixed={"encoder_layers": 0, "norm": "rms", "positions": "rotary", "activation": "swiglu"}
    | dict.fromkeys(("scale_embedding", "qkv_bias", "attention_out_bias", "ffn_bias"), False),
    settings={ours: theirs for ours, theirs in _SHAPE.items() if ours != "activation"}
    | {
        "decoder_layers": "num_hidden_layers",
        "key_heads": "num_key_value_heads",
        "head_width": "head_dim",
        "norm_eps": "rms_norm_eps",
        "rotary_base": "rope_theta",
        "rotary_stretch": "rope_scaling",
        "attention_dropout": "attention_dropout",
    },
    weights={"embedding": "embed_tokens", "decoder.norm": "norm", "output": "/lm_head"}
    | _blocks("decoder", "layers", _LLAMA_BLOCK),
    defaults={"rms_norm_eps": 1e-6, "tie_word_embeddings": False},
    required={"hidden_act": "silu", "partial_rotary_factor": 1},
)
_LLAMA = replace(
    _MISTRAL,
    stock_class="LlamaForCausalLM",
    settings=_MISTRAL.settings
    | {
        "qkv_bias": "attention_bias",
        "attention_out_bias": "attention_bias",
        "ffn_bias": "mlp_bias",
    },
)
_QWEN2 = replace(
    _MISTRAL,
    stock_class="Qwen2ForCausalLM",
    fixed=_MISTRAL.fixed | {"qkv_bias": True},
    required=_MISTRAL.required | {"use_sliding_window": False},
)

_FAIRSEQ_BLOCK = {
    "attention.layer.qkv": "self_attn.{q,k,v}_proj",
    "attention.layer.out": "self_attn.out_proj",
    "attention.norm": "self_attn_layer_norm",
    "cross.layer.q": "encoder_attn.q_proj",
    "cross.layer.kv": "encoder_attn.{k,v}_proj",
    "cross.layer.out": "encoder_attn.out_proj",
    "cross.norm": "encoder_attn_layer_norm",
    "ffn.layer.up": "fc1",
    "ffn.layer.out": "fc2",
    "ffn.norm": "final_layer_norm",
}
# fairseq's own names, which transformers kept for the models that it took over.
FAIRSEQ = {
    "embedding": "decoder.embed_tokens",
    "source_embedding": "encoder.embed_tokens",
    "output": "decoder.output_projection",
} | {
    ours: theirs
    for side in ("encoder", "decoder")
    for ours, theirs in {
        f"{side}.positions": f"{side}.embed_positions",
        f"{side}.embedding_norm": f"{side}.layernorm_embedding",
        f"{side}.norm": f"{side}.layer_norm",
        **_blocks(side, f"{side}.layers", _FAIRSEQ_BLOCK),
    }.items()
}
FAIRSEQ_SPARE_POSITIONS = 2
_M2M100 = Family(
    "M2M100ForConditionalGeneration",
    "seq2seq",
    "model.",
    fixed={},
    settings=_COMMON
    | {
        "max_length": "max_position_embeddings",
        "width": "d_model",
        "heads": "encoder_attention_heads,decoder_attention_heads",
        "ffn": "encoder_ffn_dim,decoder_ffn_dim",
        "activation": "activation_function",
    }
    | {name: name for name in ("encoder_layers", "decoder_layers", "scale_embedding")}
    | {name: name for name in ("dropout", "attention_dropout", "activation_dropout")},
    weights=FAIRSEQ | {"embedding": "decoder.embed_tokens|shared", "output": "/lm_head"},
    defaults={"scale_embedding": True},
    required={"pad_token_id": 1},
    exported={"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0},
)
_FSMT = replace(
    _M2M100,
    stock_class="FSMTForConditionalGeneration",
    fixed={"norm_place": "post"},
    settings=_M2M100.settings
    | {"vocab_size": "tgt_vocab_size", "source_vocab_size": "src_vocab_size"},
    exported=_M2M100.exported | {"langs": ["source", "target"]},
    weights=FAIRSEQ,
    defaults={"scale_embedding": True, "tie_word_embeddings": False},
)
_BLENDERBOT = replace(
    _M2M100,
    stock_class="BlenderbotForConditionalGeneration",
    fixed={"positions": "learned"},
    weights=_M2M100.weights | {"logits.bias": "/final_logits_bias"},
    defaults={"scale_embedding": False, "activation_function": "gelu"},
    required={},
)
_MBART = replace(
    _BLENDERBOT,
    stock_class="MBartForConditionalGeneration",
    fixed={"positions": "learned", "embedding_norm": True},
    spare_positions=FAIRSEQ_SPARE_POSITIONS,
)

# By `model_type`. A model trained here is exported as the first that can express it.
FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, stock_class="XLMRobertaForMaskedLM"),
    "camembert": replace(_ROBERTA, stock_class="CamembertForMaskedLM"),
    "distilbert": _DISTILBERT,
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "mistral": replace(_MISTRAL, window=("sliding_window", 4096)),
    "qwen2": _QWEN2,
    "m2m_100": _M2M100,
    "fsmt": _FSMT,
    "blenderbot": _BLENDERBOT,
    "mbart": _MBART,
    "bart": replace(
        _MBART,
        stock_class="BartForConditionalGeneration",
        fixed=_MBART.fixed | {"norm_place": "post"},
    ),
    "marian": replace(
        _BLENDERBOT,
        stock_class="MarianMTModel",
        fixed={"norm_place": "post", "sinusoids": "marian"},
        required={"share_encoder_decoder_embeddings": True},
    ),
}
