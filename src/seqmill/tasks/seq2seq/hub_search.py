"""transformers' rules for the search of an encoder-decoder that comes from the hub."""

from dataclasses import replace

from seqmill.decode.constraints import Constraints
from seqmill.hub.generation import HubGeneration
from seqmill.tasks.common.hub_search import HubConstraints, hub_constraints, most_new_tokens
from seqmill.tasks.common.search import TokenLists
from seqmill.tasks.seq2seq.pair_predictor import PairPredictor


def as_in_transformers(
    own: Constraints, generation: HubGeneration, predictor: PairPredictor, sources: TokenLists
) -> HubConstraints:
    """Turn seqmill's `own` rules for some sources into transformers'.

    The decoder is then given its start token alone, and the search writes any target tag.
    """
    options = own.options
    template = predictor.template(options)
    first = forced_first_token(generation, template.target_tag, predictor)
    # transformers' limits count the tokens that it forces, and seqmill's count those of the text.
    forced = (first is not None) + bool(generation.forced_eos_token_id)
    is_given = options.max_length is not None or options.max_length_ratio is not None
    longest = predictor.longest_target(options) + forced
    limits = []
    for limit, prefix in zip(own.limits, own.prefixes, strict=True):
        most = most_new_tokens(generation, options, 1, limit if is_given else limit + forced)
        limits.append(min(max(1, most, len(prefix) + forced if prefix else 0), longest))
    constraints = hub_constraints(
        replace(own, limits=limits),
        generation.model_copy(update={"forced_bos_token_id": first}),
        [[template.start]] * len(sources),
        [template.encoder_input(source) for source in sources],
        predictor,
    )
    return replace(constraints, tag=template.target_tag)


def forced_first_token(
    generation: HubGeneration, target_tag: int | None, predictor: PairPredictor
) -> int | None:
    """Return the token that every output begins with, which is any language's tag.

    BART's `<s>` is a tag in training, but it is forced only if the model's settings say so.
    """
    if target_tag is None or predictor.tokenizer.pieces([target_tag]) == ["<s>"]:
        return generation.forced_bos_token_id
    return target_tag
