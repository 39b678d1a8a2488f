"""A virtual environment for each peer that cannot share ours.

Each lies over the one that is running, so that every contender has the very same PyTorch.
"""

import site
import subprocess
import sys
from pathlib import Path

HOME = Path(__file__).with_name(".peers")
# Each string holds the arguments of one `pip install`, and they run in order.
INSTALLS = {
    "fairseq": [
        "pip<24.1",  # Later ones refuse OmegaConf 2.0's metadata.
        "hydra-core==1.0.7 omegaconf==2.0.6 bitarray cffi regex",
        "--no-deps fairseq==0.12.2",  # It needs a C++ compiler.
    ],
    "eole": [
        "configargparse pyahocorasick rapidfuzz torch-optimi aiohttp pyonmttok requests",
        "uvicorn fastapi",  # Its command imports its server.
        "--no-deps eole==0.6.4",  # The rest are for speech and other tokenizers.
    ],
}
# Python 3.11 refuses the dataclasses of fairseq and Hydra as defaults unless they have a hash.
HASHABLE = """
import dataclasses

def process(cls, *arguments, original=dataclasses._process_class, **options):
    cls = original(cls, *arguments, **options)
    if cls.__hash__ is None and cls.__module__.startswith(("fairseq", "hydra")):
        cls.__hash__ = object.__hash__
    return cls

dataclasses._process_class = process
"""


def python_of(peer):
    """Install the peer unless that has been done, and return its interpreter."""
    folder = HOME / peer
    python = folder / "bin/python"
    done = folder / "installed"
    if not done.exists() or done.read_text() != str(INSTALLS[peer]):
        print(f"Installing {peer} in {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "hashable.py").write_text(HASHABLE)
        lines = site.getsitepackages()
        if peer == "fairseq":
            lines.append("import hashable")
        (packages / "shared.pth").write_text("\n".join(lines))
        for arguments in INSTALLS[peer]:
            pip = [python, "-m", "pip", "install", "--quiet"]
            subprocess.run([*pip, *arguments.split()], check=True)
        done.write_text(str(INSTALLS[peer]))
    return python
