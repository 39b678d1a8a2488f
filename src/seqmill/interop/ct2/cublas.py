"""cuBLAS for CTranslate2, whose wheels need that of CUDA 12, while torch's bring CUDA 13's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import CDLL
from importlib import metadata

from seqmill.utils.errors import InputError

_WHEEL = "nvidia-cublas-cu12"
_LIBRARIES = ("libcublas.so.12", "cublas64_12.dll")


@contextmanager
def providing_cublas() -> Iterator[None]:
    """Load cuBLAS 12 from its wheel, if that is installed, and explain a library that is missing.

    The system's loader does not look inside wheels, but does find a library that is loaded already.
    """
    # Without the wheel, the system may have the library, or this build may need another.
    with suppress(metadata.PackageNotFoundError, OSError):
        for file in metadata.files(_WHEEL) or ():
            if file.name in _LIBRARIES:
                CDLL(str(file.locate()))
    try:
        yield
    except RuntimeError as error:
        if "is not found or cannot be loaded" not in str(error):
            raise
        raise InputError(
            f"CTranslate2 cannot use the GPU: {error}; run `pip install {_WHEEL}`, "
            "or choose the device cpu"
        ) from error
