"""The shapes and batch sizes that every contender is given, on Multi30k English to German."""

from pathlib import Path
from typing import NamedTuple

WARM_UP = 2  # Updates that are not timed.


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
    decoder_layers: int | None = None  # If not `layers`.

    @property
    def settings(self):
        shape = {f"model.{x}": getattr(self, x) for x in ("layers", "width", "heads", "ffn")}
        return shape | {
            "model.dropout": self.dropout,
            "tokenizer.vocab_size": self.vocabulary,
            "train.batch_tokens": self.batch_tokens,
            "train.device": self.device,
            "train.precision": self.precision,
            "optim.name": "adamw",
        }

    @property
    def passes(self):
        """In which a peer makes an update. On a CPU four are faster, as each is padded less."""
        return 4 if self.device == "cpu" else 1

    def flop(self, sources_per_target):
        """For a target token: six for each weight that it meets. Attention's own are left out."""
        per_source = self.layers * (6 * self.width**2 + 2 * self.width * self.ffn)
        return 6 * (per_source * (1 + sources_per_target) + self.width * self.vocabulary)


REFERENCE = Workload(3, 256, 4, 1024, 8000, 4096)
BIG = Workload(6, 1024, 16, 4096, 32000, 25000, device="cuda", precision="bf16")
BY_DEVICE = {x.device: x for x in (REFERENCE, BIG)}


def write_pieces(data, folder):
    """Cut the training text by the tokenizer of `folder`/run, for peers that take tokens.

    Give the vocabulary, less its markers, and each side's number of tokens.
    """
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/run/model/tokenizer.json")
    counts = []
    for side in ("en", "de"):
        lines = (data / f"train.{side}").read_text("utf-8").split("\n")[:-1]
        pieces = [x.tokens for x in tokenizer.encode_batch(lines, add_special_tokens=False)]
        text = "".join(" ".join(row) + "\n" for row in pieces)
        Path(folder, f"train.{side}").write_text(text, "utf-8")
        counts.append(sum(len(row) + 1 for row in pieces))
    return [*map(tokenizer.id_to_token, range(4, tokenizer.get_vocab_size()))], counts
