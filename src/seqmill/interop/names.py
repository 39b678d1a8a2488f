"""Our weights' names in fairseq, whose scheme transformers kept for the models it took over."""

import re

_RENAMED = {
    r"^source_embedding": "encoder.embed_tokens",
    r"^embedding": "decoder.embed_tokens",
    r"^output": "decoder.output_projection",
    r"coder\.norm": "coder.layer_norm",
    r"\.embedding_norm": ".layernorm_embedding",
    r"\.positions": ".embed_positions",
    r"\.blocks": ".layers",
    r"ffn\.layer\.up": "fc1",
    r"ffn\.layer\.out": "fc2",
    r"ffn\.norm": "final_layer_norm",
    r"\.attention\.": ".self_attn.",
    r"\.cross\.": ".encoder_attn.",
    r"attn\.norm": "attn_layer_norm",
    r"attn\.layer\.out": "attn.out_proj",
}
# fairseq numbers the first token 2, so its tables of learned positions have this many more rows.
POSITION_OFFSET = 2


def foreign_names(name: str) -> list[str]:
    """More than one if ours is several of theirs stacked."""
    for ours, theirs in _RENAMED.items():
        name = re.sub(ours, theirs, name)
    if match := re.fullmatch(r"(.*attn)\.layer\.([qkv]+)\.(\w+)", name):
        return [f"{match[1]}.{letter}_proj.{match[3]}" for letter in match[2]]
    return [name]
