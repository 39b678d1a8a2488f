"""The order of a pipeline's passes and transfers."""

from contextlib import closing
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
from groups import group_at, layout, results
from support import job_for

from seqmill.parallel.pipeline_schedule import plan_passes, run_passes


class RecordingGroup:
    """Notes each batch of transfers as `(direction, peer, size)`, and sends nothing."""

    def __init__(self):
        self.batches = []

    def start_transfers(self, sends, receives):
        kinds = (("to", sends), ("from", receives))
        self.batches.append({(way, x.peer, len(x.tensor)) for way, some in kinds for x in some})
        return lambda: None


def transfers_of(schedule, stage, stages, count):
    """Each micro-batch has its own size, which tells its transfers from the others'."""

    def forward(index, received):
        return torch.ones(index + 1) + received.sum()

    group = RecordingGroup()
    sizes = [index + 1 if stage else 0 for index in range(count)]
    run_passes(plan_passes(schedule, stage, stages, count), forward, sizes, group, "cpu")
    return group.batches


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "forward"])
def test_no_stage_waits_for_ever_even_if_a_send_lasts_until_it_is_received(schedule):
    """That is how NCCL behaves, while gloo is more forgiving."""
    for stages, count in ((stages, count) for stages in range(2, 6) for count in range(1, 12)):
        queues = [transfers_of(schedule, stage, stages, count) for stage in range(stages)]
        made = 0
        while any(queues):
            heads = [queue[0] if queue else set() for queue in queues]
            ready = [
                (stage, peer, size)
                for stage, head in enumerate(heads)
                for way, peer, size in head
                if way == "to" and ("from", stage, size) in heads[peer]
            ]
            assert ready, f"{stages} stages deadlock on {count} micro-batches at {heads}"
            for stage, peer, size in ready:
                heads[stage].remove(("to", peer, size))
                heads[peer].remove(("from", stage, size))
            made += len(ready)
            queues = [[batch for batch in queue if batch] for queue in queues]
        assert made == (stages - 1) * count * (1 if schedule == "forward" else 2)


def test_1f1b_keeps_the_activations_of_few_micro_batches():
    for stage in range(4):
        passes = plan_passes("1f1b", stage, 4, 20)
        assert max(accumulate(-1 if one.is_backward else 1 for one in passes)) == 4 - stage


def traffic(rank_info, recipe):
    """For each update: the elements that are sent, and those of the activations at the cut."""
    batch_isend_irecv, sent, found = dist.batch_isend_irecv, [], []

    def recording(operations):
        sent.extend(len(one.tensor) for one in operations if one.op is dist.isend)
        return batch_isend_irecv(operations)

    with group_at(rank_info) as group, pytest.MonkeyPatch.context() as patch:
        job = job_for(recipe, group)
        patch.setattr(dist, "batch_isend_irecv", recording)
        for name in ("send", "recv", "all_reduce", "all_gather", "broadcast", "new_group"):
            patch.delattr(dist, name)
        with closing(job.prefetcher()) as prefetcher:
            for number, micro_tokens in enumerate((10, 40, 25)):
                batch = prefetcher.get(number, micro_tokens)
                job.strategy.backward(0, batch.micro_batches, batch.counts, 1.0)
                tokens = [len(one.inputs.source.tokens) for one in batch.micro_batches]
                found.append((sent.copy(), [recipe["model.width"] * count for count in tokens]))
                sent.clear()
    return found


def test_stages_exchange_only_activations_and_gradients_however_the_shapes_change(recipe):
    for updates in results(2, traffic, recipe | layout(2, "pipeline", split=[1, 4])):
        assert len({len(expected) for _, expected in updates}) > 1
        for sent, expected in updates:
            assert sent == expected
