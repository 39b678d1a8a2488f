"""The commands that make one model from another."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Out = Annotated[Path, Option(help="A new or empty folder.")]


def average(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    last: Annotated[int, Option(min=1, help="How many checkpoints.")],
    out: Out,
) -> None:
    """Average the weights of a run's last checkpoints."""
    from seqmill.tools.average import average_checkpoints

    average_checkpoints(run, last, out)


def fairseq(
    checkpoint: Annotated[
        Path, Argument(metavar="CHECKPOINT", help="A transformer's or fconv's .pt file.")
    ],
    dict_dir: Annotated[Path, Option(help="The folder of dict.LANGUAGE.txt files.")],
    out: Out,
    words: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE ...]", help="Override stored settings, by fairseq's names."),
    ] = None,
    spm: Annotated[Path | None, Option(help="Its SentencePiece model, to take raw text.")] = None,
) -> None:
    """Import a fairseq checkpoint. Nothing that the file names is run."""
    from seqmill.interop.fairseq.importer import import_fairseq
    from seqmill.recipe.sources import from_words

    import_fairseq(checkpoint, dict_dir, spm, out, from_words(words or []))


def elmo(
    weights: Annotated[Path, Argument(metavar="WEIGHTS", help="bilm-tf's HDF5 file.")],
    options: Annotated[Path, Option(help="Its options.json.")],
    out: Out,
) -> None:
    """Import ELMo's published weights."""
    from seqmill.interop.bilm import import_elmo

    import_elmo(weights, options, out)


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A run or model folder, or a hub name.")],
    to: Annotated[Literal["transformers", "ctranslate2"], Option(help="The library.")],
    out: Out,
    int8: Annotated[bool, Option("--int8", help="Quantise, for CTranslate2.")] = False,
    input: Annotated[
        Path | None, Option(help="Compare on its first 100 lines, not on made-up ones.")
    ] = None,
    source_tag: Annotated[str | None, Option(help="The source language to export for.")] = None,
    target_tag: Annotated[str | None, Option(help="The target language to export for.")] = None,
) -> None:
    """Write a model for another library, and check that it gives the same outputs there."""
    from seqmill.decode.options import GenerationOptions
    from seqmill.interop import export

    export.export(
        model, to, out, int8, input, GenerationOptions(source_tag=source_tag, target_tag=target_tag)
    )
