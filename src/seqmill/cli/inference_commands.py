"""The commands that put a model to work."""

import json
import math
import re
from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import seqmill
from seqmill.decode.options import Engine, GenerationOptions, Marks
from seqmill.utils.errors import InputError

Models = Annotated[
    list[str],
    Argument(
        metavar="MODEL...", help="Run or model folders, or hub names; several are an ensemble."
    ),
]
Input = Annotated[
    Path | None, Option(help="One source a line, or a fairseq DATA-BIN/SPLIT. [default: stdin]")
]
Output = Annotated[Path | None, Option(help="[default: stdout]")]
Quiet = Annotated[bool, Option("--quiet", help="Print only the closing summary.")]
Shard = Annotated[str | None, Option(metavar="I/N", help="Take every Nth line, from line I.")]
Alignment = Annotated[bool, Option("--alignment", help="Add each token's most attended source.")]
RemoveMarks = Annotated[Marks | None, Option(help="Join subwords: `@@ `, or SentencePiece's.")]
OneModel = Annotated[str, Argument(metavar="MODEL", help="A run or model folder, or a hub name.")]
SourcePrefix = Annotated[
    str | None, Option(help="Text to put before each line. [default: the model's]")
]
Tag = Annotated[str | None, Option(help="That side's language. [default: the model's]")]
Document = Annotated[
    Literal["line", "block"], Option(help="An input is a line, or those between blank ones.")
]
Encoding = Annotated[str, Option(help="Of the files that are read.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[Literal["fp32", "bf16", "fp16"], Option(help="Of the matrix products.")]
OutsideTask = Annotated[
    str | None, Option(help="module:Class, for a model whose task is not installed.")
]
MetricName = StrEnum("MetricName", ["bleu", "chrf", "token-bleu", "rouge"])


def generate(
    context: typer.Context,
    models: Models,
    input: Input = None,
    output: Output = None,
    reference: Annotated[Path | None, Option(help="Score the output against these lines.")] = None,
    metric: Annotated[
        list[MetricName] | None, Option(help="May be repeated. [default: bleu, chrf]")
    ] = None,
    format: Annotated[Literal["text", "jsonl", "fairseq"], Option(help="Of the output.")] = "text",
    quiet: Quiet = False,
    beam: Annotated[
        int, Option(help="1 is greedy search. For task=mask_predict, lengths to try.")
    ] = GenerationOptions.beam,
    nbest: Annotated[int, Option(help="Outputs for each input line.")] = GenerationOptions.nbest,
    length_penalty: Annotated[
        float, Option(help="Scores are divided by length to this power.")
    ] = GenerationOptions.length_penalty,
    unknown_penalty: Annotated[
        float, Option(help="Nats taken from the unknown token.")
    ] = GenerationOptions.unknown_penalty,
    min_length: Annotated[
        int, Option(help="Fewest tokens in an output.")
    ] = GenerationOptions.min_length,
    max_length: Annotated[int | None, Option(help="Most tokens. [default: the model's]")] = None,
    max_length_ratio: Annotated[
        float | None, Option(help="Allow this many more for each source token.")
    ] = None,
    no_repeat: Annotated[int, Option(metavar="N", help="Repeat no N-gram of tokens.")] = 0,
    sample: Annotated[bool, Option("--sample", help="Draw outputs at random.")] = False,
    temperature: Annotated[
        float, Option(help="Divides the logits.")
    ] = GenerationOptions.temperature,
    top_k: Annotated[int | None, Option(help="Sample among the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample among the likeliest that hold P.")] = None,
    seed: Annotated[int, Option(help="Of the samples.")] = GenerationOptions.seed,
    mbr: Annotated[bool, Option("--mbr", help="Choose among --beam candidates by chrF.")] = False,
    prefix: Annotated[Path | None, Option(help="How each output must begin, a line each.")] = None,
    prefix_tokens: Annotated[int, Option(help="Begin with this many of the reference's.")] = 0,
    alignment: Alignment = False,
    replace_unknown: Annotated[
        bool, Option("--replace-unknown", help="Copy the most attended source word instead.")
    ] = False,
    dictionary: Annotated[
        Path | None, Option(help="Lines of `source target`, to translate the copied words.")
    ] = None,
    remove_marks: RemoveMarks = None,
    source_prefix: SourcePrefix = None,
    source_tag: Tag = None,
    target_tag: Tag = None,
    blank: Annotated[
        str | None, Option(help="What bert and maskgan fill. [default: [MASK] and <mask>]")
    ] = None,
    constrain: Annotated[bool, Option(help="Hold task=songnet to the template.")] = True,
    rhyme: Annotated[bool, Option("--rhyme", help="Hold it to rhyme as well.")] = False,
    rhyme_scheme: Annotated[
        str | None, Option(help="The same, by a scheme such as ABAB. [default: the poem's]")
    ] = None,
    passes: Annotated[
        int, Option(help="Most passes of task=mask_predict.")
    ] = GenerationOptions.passes,
    history: Annotated[bool, Option("--history", help="Add its tokens at each pass.")] = False,
    document: Document = "line",
    shard: Shard = None,
    engine: Annotated[
        Engine, Option(help="What searches. int8 is the quickest on a CPU.")
    ] = "seqmill",
    batch_size: Annotated[
        int, Option(help="Lines searched at once.")
    ] = GenerationOptions.batch_size,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
    precision: Precision = "fp32",
    task: OutsideTask = None,
) -> None:
    """Generate an output for each input line, in order."""
    from seqmill.cli.streams import Blocks, Prompts, read_replacements

    if history and format == "text":
        raise InputError("--history needs --format jsonl or --format fairseq")
    prompts = (Prompts if document == "line" else Blocks)(input, reference, prefix, encoding, shard)
    values = {field.name: context.params[field.name] for field in fields(GenerationOptions)}
    if dictionary is not None:
        values["dictionary"] = read_replacements(dictionary, encoding)
        prompts.files.append(dictionary)
    try:
        options = GenerationOptions.of(values)
    except InputError as error:
        names = r"\b(" + "|".join(values) + r")\b"
        flagged = re.sub(names, lambda name: "--" + name[0].replace("_", "-"), str(error))
        raise InputError(flagged) from None
    if replace_unknown and prompts.binarised:
        raise InputError("--replace-unknown needs the source as text, with its unknown words")
    from seqmill.cli.batch_runner import Answering

    model = seqmill.load(*models, device=device, precision=precision, task=task, engine=engine)
    Answering(model, prompts, options, format, output, quiet).generate(metric or [])


def score(
    models: Models,
    input: Input = None,
    reference: Annotated[
        Path | None, Option(help="The lines to score. [default for a language model: the input]")
    ] = None,
    output: Output = None,
    format: Annotated[Literal["jsonl", "fairseq"], Option(help="Of the output.")] = "jsonl",
    quiet: Quiet = False,
    alignment: Alignment = False,
    remove_marks: RemoveMarks = None,
    source_prefix: SourcePrefix = None,
    source_tag: Tag = None,
    target_tag: Tag = None,
    document: Document = "line",
    shard: Shard = None,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
    precision: Precision = "fp32",
    task: OutsideTask = None,
) -> None:
    """Give each reference's token log-probabilities, mean rank and entropy."""
    from seqmill.cli.batch_runner import Answering
    from seqmill.cli.streams import Blocks, Prompts

    prompts = (Prompts if document == "line" else Blocks)(input, reference, None, encoding, shard)
    options = GenerationOptions(
        alignment=alignment,
        remove_marks=remove_marks,
        source_prefix=source_prefix,
        source_tag=source_tag,
        target_tag=target_tag,
    )
    model = seqmill.load(*models, device=device, precision=precision, task=task)
    Answering(model, prompts, options, format, output, quiet).score()


def embed(
    model: OneModel,
    input: Annotated[Path | None, Option(help="One text a line. [default: stdin]")] = None,
    output: Annotated[
        Path | None, Option(help="NumPy if it ends in .npy, else JSON Lines. [default: stdout]")
    ] = None,
    pooling: Annotated[
        Literal["mean", "first", "none"],
        Option(help="Over a line's tokens; BERT's first is [CLS]."),
    ] = "mean",
    layer: Annotated[str, Option(help="top, average, all, or a number from 0.")] = "top",
    normalise: Annotated[bool, Option("--normalise", help="Scale to length 1.")] = False,
    carry: Annotated[
        bool, Option("--carry", help="Keep ELMo's state from line to line, as bilm-tf does.")
    ] = False,
    shard: Shard = None,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
    precision: Precision = "fp32",
    task: OutsideTask = None,
) -> None:
    """Write a vector for each input line, in order."""
    from seqmill.cli.streams import Prompts
    from seqmill.cli.vectors import write_vectors
    from seqmill.core.pooling import EmbeddingOptions

    if carry and shard:
        raise InputError("--carry needs every line in turn, so it cannot be combined with --shard")
    prompts = Prompts(input, None, None, encoding, shard)
    how = EmbeddingOptions(pooling, layer, normalise, carry)
    write_vectors(
        seqmill.load(model, device=device, precision=precision, task=task), prompts, how, output
    )


def rerank(
    model: OneModel,
    queries: Annotated[str, Option(metavar="FILE", help="Ids and texts.")],
    docs: Annotated[list[str], Option(metavar="FILE", help="The same; a glob, or repeated.")],
    run: Annotated[
        str | None,
        Option(metavar="FILE", help="Candidates, or a list of queries. [default: BM25's]"),
    ] = None,
    qrels: Annotated[str | None, Option(metavar="FILE", help="Measure against these.")] = None,
    output: Output = None,
    depth: Annotated[
        int | None,
        Option(min=1, help="Candidates a query. [default: all of a run's; 100 of BM25's]"),
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(help="May be repeated. [default: ndcg@20, map, mrr, p@10, recall@20]"),
    ] = None,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
    precision: Precision = "fp32",
    task: OutsideTask = None,
) -> None:
    """Put each query's candidate documents in order, as a TREC run."""
    from seqmill.cli import reranking
    from seqmill.cli.streams import known_encoding
    from seqmill.data.corpus import expand
    from seqmill.data.retrieval.pools import RetrievalDataset
    from seqmill.metrics.ranking import USUAL, check_measures

    if metric and not qrels:
        raise InputError("--metric needs --qrels")
    measures = check_measures(metric or USUAL, "--metric") if qrels else []
    given = {"--queries": queries, "--qrels": qrels, "--run": run}
    asked, judged, candidates = (expand(key, x) if x else [] for key, x in given.items())
    texts = [path for pattern in docs for path in expand("--docs", pattern)]
    library = RetrievalDataset(asked, texts, judged, known_encoding(encoding), None)
    loaded = seqmill.load(model, device=device, precision=precision, task=task)
    reranking.rerank(loaded, library, candidates, depth, measures, output)


def evaluate(
    model: OneModel,
    words: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE ...]", help="data.valid, valid.beam and so on."),
    ] = None,
    device: Device = "auto",
    task: OutsideTask = None,
) -> None:
    """Print a model's metrics as JSON, on its run's validation data or on other data."""
    from seqmill.recipe.sources import from_words

    settings = from_words(words or [])
    metrics = seqmill.load(model, device=device, task=task).evaluate(settings)
    print(json.dumps({name: x if math.isfinite(x) else None for name, x in metrics.items()}))
