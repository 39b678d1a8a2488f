"""SongNet as consecutive parts. The carry is the decoder's activations, and its memory."""

from typing import Any

from torch import nn

from seqmill.core.task import Carry, Part
from seqmill.models.songnet import SongNetModel
from seqmill.nn.packed import Memory, Packed
from seqmill.tasks.common.parts import Head
from seqmill.tasks.songnet.forms import PoemInputs


def songnet_parts(model: SongNetModel, head: Head) -> list[Part]:
    stack, width = model.decoder, model.config.width

    def shapes(inputs: PoemInputs) -> list[tuple[int, ...]]:
        return [(len(inputs.target), width), (len(inputs.templates.streams), width)]

    def embed(_: Carry, inputs: PoemInputs) -> Carry:
        added, memory = model.plan(inputs.templates)
        vectors = model.embedding(inputs.previous) + added
        return stack.embed(vectors, Packed(inputs.layout)), memory.states

    def block(number: int, module: nn.Module) -> Part:
        def run(carry: Carry, inputs: PoemInputs) -> Carry:
            scope = Packed(inputs.layout, Memory(carry[1], inputs.templates.layout))
            return module(carry[0], scope), carry[1]

        return Part(f"decoder.{number}", [module], run, shapes, block=module)

    def finish(carry: Carry, inputs: PoemInputs) -> Any:
        return head(stack.norm(carry[0]), inputs)

    first = [
        model.embedding,
        model.template,
        stack.embedding_norm,
        *filter(None, [stack.positions]),
    ]
    return [
        Part("decoder.embedding", first, embed, lambda _: []),
        *(block(number, module) for number, module in enumerate(stack.blocks)),
        Part("head", [stack.norm, *model.output_modules], finish, shapes),
    ]
