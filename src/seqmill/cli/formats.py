"""How the results for one input line are written."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seqmill.core.results import (
    LINE_BREAKS,
    Hypothesis,
    Prompt,
    Refined,
    Scored,
    one_line,
    without_marks,
)
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.decode.options import GenerationOptions

_BITS = 1 / math.log(2)
_BLANK = Hypothesis("", 0.0, [], [], None)


@dataclass(frozen=True)
class Formats:
    """Each format is a method of its name."""

    tokenizer: Tokenizer
    options: GenerationOptions
    keeps_line_breaks: bool = False  # In `text`, where a blank line then follows each output.

    def text(self, _: Prompt, found: Sequence[Hypothesis]) -> str:
        if self.keeps_line_breaks:
            each = ([*filter(str.strip, item.text.splitlines()), "", ""] for item in found)
            return "".join(map("\n".join, each))
        return "".join(f"{one_line(item.text)}\n" for item in found) + "\n" * (
            self.options.nbest - len(found)
        )

    def jsonl(self, prompt: Prompt, found: Sequence[Hypothesis]) -> str:
        record: dict[str, Any] = {"line": prompt.line}
        record["source"] = self.tokenizer.source.plain(prompt.source)
        if prompt.reference is not None:
            record["reference"] = self.tokenizer.plain(prompt.reference)
        items = [{key: x for key, x in vars(item).items() if x is not None} for item in found]
        record |= items[0] if found and isinstance(found[0], Scored) else {"hypotheses": items}
        text = json.dumps(record, ensure_ascii=False)
        return LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"

    def fairseq(self, prompt: Prompt, found: Sequence[Hypothesis]) -> str:
        rows = [("S", self._shown(self.tokenizer.source, prompt.source, "<unk>"))]
        if prompt.reference is not None:
            rows.append(("T", self._shown(self.tokenizer, prompt.reference, "<<unk>>")))
        for item in found or [_BLANK]:
            score = item.score * _BITS
            tokens = self.tokens(item)
            text = tokens if self.tokenizer.takes_tokens else item.text
            rows += [("H", f"{score}\t{tokens}"), ("D", f"{score}\t{text}")]
            rows.append(("P", " ".join(f"{x * _BITS:.4f}" for x in item.log_probs)))
            if self.options.alignment:
                links = enumerate(item.alignment or [])
                rows.append(("A", " ".join(f"{source}-{target}" for target, source in links)))
            if isinstance(item, Scored):
                rows.append(("R", f"{item.rank:.4f}"))
            if isinstance(item, Refined):
                rows.append(("I", str(item.steps - 1)))
                rows += [(f"E_{n}", " ".join(own)) for n, own in enumerate(item.history or ())]
        return "".join(f"{x[0]}-{prompt.line - 1}{x[1:]}\t{one_line(text)}\n" for x, text in rows)

    def tokens(self, item: Hypothesis) -> str:
        """As an H line has them. fairseq does not write `<s>`."""
        return self._unmarked(" ".join(token for token in item.tokens if token != "<s>"))

    def reference_tokens(self, reference: str) -> str:
        """Where the model has no token, something that no output can match."""
        return self._tokens_of(self.tokenizer, reference, "<<unk>>")

    def reference_text(self, reference: str) -> str:
        return self._unmarked(self.tokenizer.plain(reference))

    def _shown(self, tokenizer: Tokenizer, text: str, unknown: str) -> str:
        if tokenizer.takes_tokens:
            return self._tokens_of(tokenizer, text, unknown)
        return self._unmarked(tokenizer.plain(text))

    def _tokens_of(self, tokenizer: Tokenizer, text: str, unknown: str) -> str:
        pieces = tokenizer.split(text)
        if not self.options.replace_unknown:
            ids = tokenizer.encode([text])[0]
            pieces = [
                unknown if n == tokenizer.unk else x for n, x in zip(ids, pieces, strict=True)
            ]
        return self._unmarked(" ".join(pieces))

    def _unmarked(self, text: str) -> str:
        return without_marks(text, self.options.remove_marks)
