"""From a model's name on the Hugging Face hub to a folder. Only data files are fetched."""

import re
from contextlib import nullcontext
from pathlib import Path

from seqmill.data.tokenizers.piece_table import FILES as TABLE_FILES
from seqmill.data.tokenizers.vocabulary import HF_TOKENIZER_FILES
from seqmill.utils.errors import InputError

_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?")
_SMALL = [
    *("config.json", "generation_config.json", "tokenizer.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model", *HF_TOKENIZER_FILES, *TABLE_FILES),
]
_WEIGHTS = {
    "model.safetensors": ["model.safetensors*", "model-*-of-*.safetensors"],
    "pytorch_model.bin": ["pytorch_model.bin*", "pytorch_model-*-of-*.bin"],
}


def could_be_on_hub(location: str) -> bool:
    """Not if its first part exists here: a mistyped path is not to be sent anywhere."""
    local = location.endswith((".pt", ".bin", ".safetensors"))
    return (
        bool(_NAME.fullmatch(location)) and not local and not Path(location.split("/")[0]).exists()
    )


def download(location: str) -> Path:
    """From the library's cache, which it brings up to date if the hub can be reached."""
    import huggingface_hub as hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    match = _NAME.fullmatch(location)
    assert match is not None
    problem = f"{location} is not a folder, and"
    try:
        for name, patterns in _WEIGHTS.items():
            with (
                disable_progress_bars()
                if _is_cached(*match.group("name", "revision"))
                else nullcontext()
            ):
                folder = Path(
                    hub.snapshot_download(
                        match["name"], revision=match["revision"], allow_patterns=_SMALL + patterns
                    )
                )
            if any(folder.glob(f"{name}*")):
                break
    except errors.GatedRepoError as error:
        raise InputError(
            f"{problem} its hub model is gated; accept its terms there, and run `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, ValueError) as error:
        raise InputError(f"{problem} the hub has no such model that you may read") from error
    except Exception as error:  # Each version of the library has its own HTTP client.
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise InputError(
                f"{problem} the hub has no such model that you may read (HTTP {status})"
            ) from error
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{problem} it could not be fetched from the hub or found in its cache ({reason}); "
            "check the network, or name a folder that holds the model"
        ) from error
    if not (folder / "config.json").is_file():
        raise InputError(f"{location} has no config.json, so it is not a transformers model")
    return folder


def _is_cached(name: str, revision: str | None) -> bool:
    import huggingface_hub as hub

    return isinstance(hub.try_to_load_from_cache(name, "config.json", revision=revision), str)
