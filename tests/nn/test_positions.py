import torch
from support import assert_close

from seqmill.nn.positions import Rotary


def test_rotary_equals_llamas():
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama as llama

    qkv = torch.randn(9, 3, 2, 8, generator=torch.Generator().manual_seed(0))
    positions = torch.arange(9)
    table = llama.LlamaRotaryEmbedding(LlamaConfig(hidden_size=16, num_attention_heads=2))
    q, k = llama.apply_rotary_pos_emb(
        qkv[None, :, 0], qkv[None, :, 1], *table(qkv, positions[None]), 2
    )
    assert_close(Rotary(8)(qkv, positions), torch.stack((q[0], k[0], qkv[:, 2]), 1))
