"""Updates that are made only to be measured, in the recipe's own layout. Nothing is kept."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from seqmill.core.run_folder import RunFolder, claim
from seqmill.parallel.cluster import RankInfo, find_rank_info
from seqmill.parallel.group import ProcessGroup
from seqmill.parallel.launch import launch
from seqmill.recipe.sources import Settings
from seqmill.training.prefetch import Prefetcher
from seqmill.training.run import explaining_shortages, session
from seqmill.training.setup.prepare import PreparedRun, TrainContext, prepare
from seqmill.training.setup.request import read_request, users_settings
from seqmill.training.update import update

Payload = dict[str, Any]


def dry_run(
    work: Callable[[Payload, RankInfo | None], Any], settings: Settings, **more: Any
) -> Any:
    """Have each process do `work`, and give the first one's result."""
    request = read_request(settings, rank_info := find_rank_info())
    payload = {"settings": users_settings(request), **more}
    alone = rank_info is not None or request.processes == 1
    return work(payload, rank_info) if alone else launch(work, payload, request.processes)


@contextmanager
def preparing(
    payload: Payload, rank_info: RankInfo | None, study: Callable[[PreparedRun], Any]
) -> Iterator[tuple[PreparedRun, ProcessGroup, Any]]:
    """The leader prepares the data and studies it. The others then get its findings, as JSON."""
    request, prepared_runs = read_request(payload["settings"], rank_info), []
    with (
        explaining_shortages(request.out),
        session(request, rank_info) as group,
        ExitStack() as held,
    ):

        def go_first() -> Any:
            prepared_runs.append(
                prepare(request, held.enter_context(claim(request.out)).cache, None)
            )
            return study(prepared_runs[0])

        found = group.run_on_main(go_first)
        with group.sync_errors():
            cache = RunFolder(request.out).cache
            prepared = prepared_runs.pop() if group.is_main else prepare(request, cache, None)
        yield prepared, group, found


def make_update(context: TrainContext, prefetcher: Prefetcher) -> None:
    context.state.step = 0  # At the first update's rate, for a run that may be shorter.
    update(context.state, prefetcher, context.strategy, context.recipe.train.clip)
