import torch
from safetensors.torch import load_file

from seqmill.utils.tensors import LazyFullTensor, write_tensors


def test_the_library_reads_what_we_write(tmp_path):
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "transposed": torch.arange(6.0).view(2, 3).T,
        "half": torch.ones(3, dtype=torch.bfloat16),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 4),
        "größe/1": torch.ones(1, dtype=torch.float64),
    }
    write_tensors(tmp_path / "file", {name: LazyFullTensor.of(x) for name, x in tensors.items()})
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
