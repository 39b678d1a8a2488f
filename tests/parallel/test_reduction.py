from groups import group_at, results

from seqmill.parallel.reduction import reduce_named


def reduced(rank_info):
    rank = rank_info.rank
    # Only adding from first to last loses the 1.
    sums = {"loss": [1.0, 2.0**60, -(2.0**60)][rank]}
    if rank == 1:
        sums = {"on_one_rank": 0.5} | sums
    counts = {"loss": rank + 1, "on_no_rank": 2, "on_one_rank": 4}
    with group_at(rank_info) as group:
        return reduce_named(group, sums, counts, loss=10 * rank)


def test_sums_and_counts_are_added_by_name_and_in_rank_order():
    for totals in results(3, reduced):
        assert totals.sums == {"loss": 0.0, "on_one_rank": 0.5}
        assert totals.counts == {"loss": 6, "on_no_rank": 6, "on_one_rank": 12}
        assert totals.per_rank["loss"].tolist() == [0, 10, 20]
