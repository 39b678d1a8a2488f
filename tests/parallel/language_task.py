"""A single-stack task: a language model of the target side."""

from functools import partial

from seqmill.models.transformer import Transformer
from seqmill.tasks.common.parts import transformer_parts
from seqmill.tasks.seq2seq.task import Seq2Seq


class LanguageModel(Seq2Seq):
    decodes = False

    def build_model(self):
        return Transformer(self.config.model_copy(update={"encoder_layers": 0}))

    def losses(self, model, inputs):
        return self._head(model, model.decode(inputs.previous, inputs.target_layout), inputs)

    def parts(self, model):
        sides = [lambda inputs: (inputs.previous, inputs.target_layout)]
        return transformer_parts(model, sides, partial(self._head, model), [model.projection])


class Indivisible(LanguageModel):
    def parts(self, model):
        return []
