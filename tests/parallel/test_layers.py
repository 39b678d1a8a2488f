"""A task's loss, computed a layer at a time."""

import pytest
import torch
from support import job_for

from seqmill import TrainingError
from seqmill.nn.layered import run_layers
from seqmill.parallel.layers import layers_with_losses


def test_losses_may_not_change_a_tensor_that_earlier_layers_have_read(recipe):
    job = job_for(recipe)
    inputs = next(job.samples()).inputs
    by_layer = run_layers(layers_with_losses(job.model, job.task.losses), (), inputs)
    assert torch.equal(by_layer["loss"], job.task.losses(job.model, inputs)["loss"])

    def flipping(model, batch):
        return job.task.losses(model, batch._replace(tokens=batch.tokens.flip(0)))

    with pytest.raises(TrainingError, match=r"change them in Examples\.batch"):
        run_layers(layers_with_losses(job.model, flipping), (), inputs)
