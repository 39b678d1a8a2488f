"""A Transformer as consecutive parts, for the strategies that divide a model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from seqmill.core.task import Activations, PipelineLayer
from seqmill.models.transformer import Stack, Transformer
from seqmill.nn.layout import Layout
from seqmill.nn.packed import Memory, PackedAttention

Side = Callable[[Any], tuple[Tensor, Layout]]  # From a batch's inputs to one stack's tokens.
Head = Callable[[Tensor, Any], dict[str, Tensor]]  # From final states and inputs to sums.


def transformer_parts(
    model: Transformer, sides: list[Side], head: Head, head_modules: list[nn.Module]
) -> list[PipelineLayer]:
    """`sides` has one entry for each stack that the model has, the encoder's first.

    The carry is the running stack's activations; and in a second stack, the first one's result.
    """
    stacks = [(name, stack) for name, stack in model.named_children() if isinstance(stack, Stack)]

    def shapes(stack: int) -> Callable[[Any], list[tuple[int, ...]]]:
        """The carry after any part of a stack."""
        begun = sides[: stack + 1][::-1]
        return lambda inputs: [(len(side(inputs)[0]), model.config.width) for side in begun]

    def embedding(index: int) -> PipelineLayer:
        name, stack = stacks[index]
        finish = [earlier.norm for _, earlier in stacks[:index]]

        def run(carry: Activations, inputs: Any) -> Activations:
            tokens, layout = sides[index](inputs)
            memory = [norm(x) for norm, x in zip(finish, carry, strict=True)]
            return stack.embed(model.embedding_of(stack)(tokens), PackedAttention(layout)), *memory

        modules = [model.embedding_of(stack), stack.embedding_norm, *finish]
        modules += filter(None, [stack.positions, stack.segments])
        return PipelineLayer(f"{name}.embedding", modules, run, shapes(index - 1))

    def block(index: int, number: int) -> PipelineLayer:
        name, stack = stacks[index]
        module = stack.blocks[number]

        def run(carry: Activations, inputs: Any) -> Activations:
            memory = Memory(carry[1], sides[0](inputs)[1]) if index else None
            return module(carry[0], PackedAttention(sides[index](inputs)[1], memory)), *carry[1:]

        return PipelineLayer(f"{name}.{number}", [module], run, shapes(index), block=module)

    parts = []
    for index, (_, stack) in enumerate(stacks):
        parts += [embedding(index), *(block(index, n) for n in range(len(stack.blocks)))]
    norm = stacks[-1][1].norm

    def finish(carry: Activations, inputs: Any) -> dict[str, Tensor]:
        return head(norm(carry[0]), inputs)

    return [*parts, PipelineLayer("head", [norm, *head_modules], finish, shapes(len(stacks) - 1))]
