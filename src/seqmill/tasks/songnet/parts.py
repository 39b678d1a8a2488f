"""SongNet as consecutive parts. The carry is the decoder's activations, and its memory."""

from typing import Any

from torch import nn

from seqmill.core.task import Activations, PipelineLayer
from seqmill.models.songnet import SongNetModel
from seqmill.nn.packed import Memory, PackedAttention
from seqmill.tasks.common.parts import Head
from seqmill.tasks.songnet.forms import PoemInputs


def songnet_parts(model: SongNetModel, head: Head) -> list[PipelineLayer]:
    stack, width = model.decoder, model.config.width

    def shapes(inputs: PoemInputs) -> list[tuple[int, ...]]:
        return [(len(inputs.target), width), (len(inputs.templates.streams), width)]

    def embed(_: Activations, inputs: PoemInputs) -> Activations:
        added, memory = model.plan(inputs.templates)
        vectors = model.embedding(inputs.previous) + added
        return stack.embed(vectors, PackedAttention(inputs.layout)), memory.states

    def block(number: int, module: nn.Module) -> PipelineLayer:
        def run(carry: Activations, inputs: PoemInputs) -> Activations:
            context = PackedAttention(inputs.layout, Memory(carry[1], inputs.templates.layout))
            return module(carry[0], context), carry[1]

        return PipelineLayer(f"decoder.{number}", [module], run, shapes, block=module)

    def finish(carry: Activations, inputs: PoemInputs) -> Any:
        return head(stack.norm(carry[0]), inputs)

    first = [
        model.embedding,
        model.template,
        stack.embedding_norm,
        *filter(None, [stack.positions]),
    ]
    return [
        PipelineLayer("decoder.embedding", first, embed, lambda _: []),
        *(block(number, module) for number, module in enumerate(stack.blocks)),
        PipelineLayer("head", [stack.norm, *model.output_modules], finish, shapes),
    ]
