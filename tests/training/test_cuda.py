import pytest
import torch
from support import first_gradient, job_for, relative_error, rows, run_command, words

import seqmill
from seqmill.nn.packed import has_varlen_kernel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SHAPE = {"model.width": 64, "optim.name": "adamw", "train.micro_tokens": 40}


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("auto", 0.05), ("fp16", 0.02)]
)
def test_the_gradient_is_the_cpus_with_dropout_on(recipe, precision, tolerance):
    _, expected = first_gradient(recipe | SHAPE)
    _, found = first_gradient(
        recipe | SHAPE | {"train.device": "cuda", "train.precision": precision}
    )
    assert relative_error(found, expected) < tolerance


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_every_layout_that_fits_the_gpus_verifies(recipe):
    result = run_command("verify", *words(recipe | SHAPE | {"train.device": "cuda"}))
    assert result.returncode == 0, result.stderr


def test_micro_batches_use_the_varlen_kernel_and_never_wait_for_the_device(recipe):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs FlashAttention")
    assert has_varlen_kernel(torch.zeros(1, 32, dtype=torch.bfloat16, device="cuda"))
    job = job_for(recipe | SHAPE | {"train.device": "cuda"})
    strategy, local_batch = job.strategy, job.prefetcher().get(0, 40)
    strategy.backward(
        0, local_batch.micro_batches, local_batch.counts, 1.0
    )  # Sends the dropout pool.
    torch.cuda.set_sync_debug_mode("error")
    try:
        strategy.backward(0, local_batch.micro_batches, local_batch.counts, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_run_moves_from_cpu_to_gpu_and_generates_alike(recipe, trained, tmp_path):
    expected = seqmill.train(recipe, {"out": tmp_path / "cpu"})
    seqmill.train(recipe, {"train.minutes": 1e-9})
    moved = seqmill.train(recipe, {"train.device": "cuda"})
    losses = [[row["loss"] for row in rows(run.path)] for run in (moved, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    lines = ["one two three", "nine"]
    models = [seqmill.load(trained["out"], device=device) for device in ("cpu", "cuda")]
    assert models[0].generate(lines) == models[1].generate(lines)
