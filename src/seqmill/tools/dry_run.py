"""Updates that are made only to be measured, in the recipe's own layout. Nothing is kept."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from seqmill.core.run_folder import RunFolder, claim
from seqmill.parallel.cluster import Seat, find_seat
from seqmill.parallel.group import Group
from seqmill.parallel.launch import launch
from seqmill.recipe.sources import Settings
from seqmill.training.prefetch import Feed
from seqmill.training.run import explaining_shortages, session
from seqmill.training.setup.prepare import Blueprint, Job, prepare
from seqmill.training.setup.request import read_request, users_settings
from seqmill.training.update import update

Order = dict[str, Any]


def rehearse(work: Callable[[Order, Seat | None], Any], settings: Settings, **more: Any) -> Any:
    """Have each process do `work`, and give the first one's result."""
    request = read_request(settings, seat := find_seat())
    order = {"settings": users_settings(request), **more}
    alone = seat is not None or request.processes == 1
    return work(order, seat) if alone else launch(work, order, request.processes)


@contextmanager
def prepared(
    order: Order, seat: Seat | None, study: Callable[[Blueprint], Any]
) -> Iterator[tuple[Blueprint, Group, Any]]:
    """The leader prepares the data and studies it. The others then get its findings, as JSON."""
    request, blueprints = read_request(order["settings"], seat), []
    with explaining_shortages(request.out), session(request, seat) as group, ExitStack() as held:

        def go_first() -> Any:
            blueprints.append(prepare(request, held.enter_context(claim(request.out)).cache, None))
            return study(blueprints[0])

        found = group.lead(go_first)
        with group.jointly():
            cache = RunFolder(request.out).cache
            blueprint = blueprints.pop() if group.leads else prepare(request, cache, None)
        yield blueprint, group, found


def make_update(job: Job, feed: Feed) -> None:
    job.state.step = 0  # At the first update's rate, for a run that may be shorter.
    update(job.state, feed, job.strategy, job.recipe.train.clip)
