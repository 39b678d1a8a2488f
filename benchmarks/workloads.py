"""The shapes and batch sizes that every contender is given, on Multi30k English to German."""

from pathlib import Path
from typing import NamedTuple

from harness import read_lines

WARM_UP = 2  # These first updates are not timed.


class Workload(NamedTuple):
    """A pre-norm Transformer with ReLU, one tied vocabulary, and label smoothing of 0.1."""

    layers: int
    width: int
    heads: int
    ffn: int
    vocabulary: int
    batch_tokens: int
    dropout: float = 0.1
    device: str = "cpu"
    precision: str = "fp32"
    decoder_layers: int | None = None  # None means as many as `layers`.

    @property
    def settings(self):
        """The recipe keys that give seqmill this workload."""
        return {
            "model.layers": self.layers,
            "model.width": self.width,
            "model.heads": self.heads,
            "model.ffn": self.ffn,
            "model.dropout": self.dropout,
            "tokenizer.vocab_size": self.vocabulary,
            "train.batch_tokens": self.batch_tokens,
            "train.device": self.device,
            "train.precision": self.precision,
            "optim.name": "adamw",
        }

    @property
    def micro_batches(self):
        """The micro-batches in a peer's update. A CPU is faster with four, which pad less."""
        return 4 if self.device == "cpu" else 1

    def flop(self, sources_per_target):
        """Return the FLOP of training on one target token: six for each weight that it meets.

        The products of queries with keys, and of their weights with values, are left out.
        """
        per_source = self.layers * (6 * self.width**2 + 2 * self.width * self.ffn)
        return 6 * (per_source * (1 + sources_per_target) + self.width * self.vocabulary)


REFERENCE = Workload(3, 256, 4, 1024, 8000, 4096)
BIG = Workload(6, 1024, 16, 4096, 32000, 25000, device="cuda", precision="bf16")
BY_DEVICE = {"cpu": REFERENCE, "cuda": BIG}


def write_pieces(data, folder):
    """Cut the training text by the tokenizer of `folder`/run, for peers that take tokens.

    Return the vocabulary, less its special tokens, and each side's number of tokens.
    """
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/run/model/tokenizer.json")
    counts = []
    for side in ("en", "de"):
        lines = read_lines(data / f"train.{side}")
        encodings = tokenizer.encode_batch(lines, add_special_tokens=False)
        pieces = [encoding.tokens for encoding in encodings]
        text = "".join(" ".join(row) + "\n" for row in pieces)
        Path(folder, f"train.{side}").write_text(text, "utf-8")
        counts.append(sum(len(row) + 1 for row in pieces))
    return [tokenizer.id_to_token(i) for i in range(4, tokenizer.get_vocab_size())], counts
