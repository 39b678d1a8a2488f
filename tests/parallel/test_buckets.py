"""The all-reduce that overlaps the backward pass."""

from unittest.mock import Mock

import pytest
import torch
from groups import group_at, layout, outcomes, results, train_as
from support import assert_close_runs, exhaust, first_gradient, relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

from seqmill import TrainingError
from seqmill.parallel import buckets
from seqmill.parallel.gradients import GradientBuffer
from seqmill.parallel.group import ProcessGroup
from seqmill.tasks.seq2seq.task import Seq2Seq


def count_launches(bucket_elements):
    """Make buckets small, and return the list that gets the size of each as it is launched."""
    all_reduce, sizes = torch.distributed.all_reduce, []

    def counted(tensor, **options):
        if options.get("async_op"):
            sizes.append(len(tensor))
        return all_reduce(tensor, **options)

    buckets._BUCKET_ELEMENTS, torch.distributed.all_reduce = bucket_elements, counted
    return sizes


def chain(group):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
    buffer = GradientBuffer(list(layers.parameters()))
    return layers, buffer, buckets.BucketReducer(buffer, group)


def reduced_both_ways(rank_info):
    sizes = count_launches(20)
    # Rank 0 uses its last layer twice, rank 1 leaves one unused, and rank 2 has no examples.
    route = [[0, 1, 3, 2, 3], [0, 2, 3], []][rank_info.rank]
    found = {}
    with group_at(rank_info) as group:
        layers, buffer, reducer = chain(group)
        for way in ("overlapped", "afterwards", "local"):
            buffer.flat.zero_()
            sizes.clear()
            x = torch.full((4,), 1.0 + group.rank)
            for index in route:
                x = layers[index](x)
            if route:
                if way == "overlapped":
                    reducer.begin()
                x.square().sum().backward()
            early = len(sizes)
            if way != "local":
                reducer.finish()
            found[way] = early, buffer.flat.clone()
    return found


def test_buckets_leave_during_the_pass_and_sum_to_the_same_bits():
    ranks = results(3, reduced_both_ways)
    assert [rank["overlapped"][0] for rank in ranks] == [4, 2, 0]
    assert [rank["afterwards"][0] for rank in ranks] == [0, 0, 0]
    for rank in ranks:
        assert torch.equal(rank["overlapped"][1], ranks[0]["afterwards"][1])
        torch.testing.assert_close(rank["overlapped"][1], sum(x["local"][1] for x in ranks))


def test_a_reduction_that_failed_part_way_leaves_nothing_behind(monkeypatch):
    # Once a CUDA graph's capture has failed, so does every launch, and the pass is then redone.
    all_reduce = Mock(side_effect=[Mock(), RuntimeError("capture"), RuntimeError("capture")])
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(buckets, "_BUCKET_ELEMENTS", 20)
    layers, buffer, reducer = chain(ProcessGroup(0, 2))
    reducer.begin()
    for work in (nn.Sequential(*layers)(torch.ones(4)).sum().backward, reducer.finish):
        with pytest.raises(RuntimeError, match="capture"):
            work()
    all_reduce.reset_mock(side_effect=True)
    reducer.begin()
    nn.Sequential(*layers)(torch.ones(4)).sum().backward()
    reducer.finish()
    assert sum(len(call.args[0]) for call in all_reduce.call_args_list) == len(buffer.flat)


def reentering(rank_info):
    count_launches(20)
    with group_at(rank_info) as group:
        layers, buffer, reducer = chain(group)
        buffer.flat.zero_()
        x = checkpoint(layers[3], layers[3](torch.ones(4)), use_reentrant=True)
        reducer.begin()
        x.sum().backward()


def test_a_gradient_that_comes_after_its_bucket_left_is_refused():
    for error in outcomes(2, reentering):
        assert isinstance(error, TrainingError) and "use_reentrant=False" in str(error)


def gradient_in_small_buckets(rank_info, recipe):
    sizes, finish, early = count_launches(500), buckets.BucketReducer.finish, []
    buckets.BucketReducer.finish = lambda self: (early.append(len(sizes)), finish(self))
    with group_at(rank_info) as group:
        return first_gradient(recipe, group)[1], early, len(sizes)


def test_a_recomputed_transformer_with_tied_weights_sends_every_bucket_early(recipe):
    recipe |= {"train.recompute": True, "train.micro_tokens": 30}
    expected = first_gradient(recipe | {"train.recompute": False})[1]
    for vector, early, total in results(2, gradient_in_small_buckets, recipe):
        assert relative_error(vector, expected) < 1e-5
        assert early == [total] and total > 5


def failing_between_buckets(rank_info, recipe):
    sizes, losses, failures = count_launches(500), Seq2Seq.losses, []

    def fail_once_buckets_have_left(_):
        if sizes and not failures:
            failures.append(len(sizes))
            exhaust()

    def hooked(self, model, inputs):
        if rank_info.rank == 1 and not failures:
            parameters = list(model.parameters())
            parameters[len(parameters) // 2].register_hook(fail_once_buckets_have_left)
        return losses(self, model, inputs)

    pytest.MonkeyPatch().setattr(Seq2Seq, "losses", hooked)
    train_as(rank_info, recipe)
    return failures, len(sizes)


def test_running_out_of_memory_between_buckets_on_one_rank_redoes_the_update(recipe, unbroken):
    (_, total), ([launched], same_total) = results(2, failing_between_buckets, recipe | layout(2))
    assert total == same_total and 0 < launched < total / (recipe["train.steps"] + 1)
    assert_close_runs(recipe["out"], unbroken(), 1e-4)
