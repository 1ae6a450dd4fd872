"""The `Map` of a Dask cluster, seen from the caller. It leaves nothing on the cluster."""

from __future__ import annotations  # An older Dask's `Future` is not generic.

import itertools
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import dask
from distributed import Client, Future, KilledWorker

from narrowcast.analysis.cluster.parcels import (
    PARCEL_BYTES,
    Parcel,
    ParcelNames,
    Sweeper,
    measure,
    packed,
)
from narrowcast.analysis.cluster.workers import Item, Map, Progress, Result
from narrowcast.api.compiling.draws import shared_seed
from narrowcast.errors import ArgumentError, ClusterError, Error
from narrowcast.ir import current_mode

CONNECT_SECONDS = 5
TASKS_PER_THREAD = 2
"""How far samples are read ahead, so that no worker waits for one."""

_ATTEMPTS = 3


@contextmanager
def cluster_map(scheduler: Any, program: object, progress: Progress) -> Iterator[Map]:
    """`scheduler` is an address, or a `Client`, which stays open."""
    with ExitStack() as stack:
        client = scheduler
        if not isinstance(scheduler, Client):
            client = stack.enter_context(closing(_connected(scheduler)))
        cluster = stack.enter_context(closing(_Cluster(client, progress)))
        cluster.start(program)
        yield cluster.map


def _connected(address: Any) -> Any:
    if not isinstance(address, str) or not address.strip():
        raise ArgumentError(
            f"expected a Dask client, or an address such as tcp://host:8786; got {address!r}"
        )
    try:
        return Client(address.strip(), timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # Dask answers a wrong address with errors of many kinds.
        raise ClusterError(f"cannot reach a Dask scheduler at {address}: {error}") from None


class _Cluster:
    def __init__(self, client: Any, progress: Progress) -> None:
        self._client, self._progress = client, progress
        self._name = f"narrowcast-{uuid.uuid4().hex}"
        self._parcels: dict[ParcelNames, object] = {}
        self._numbers = itertools.count()
        self._futures: set[Any] = set()
        self._idle: ParcelNames | None = None
        """The function that was mapped last. It stays, with all that it has compiled, for a search
        that maps it again."""

    def start(self, program: object) -> None:
        with _blaming_the_cluster():
            self._client.register_plugin(Sweeper(self._name, self._client.id))
            if not self._threads():
                self._progress("waiting for the cluster's first worker")
        self._send(program)

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result]]:
        if self._idle and self._parcels[self._idle] is function:
            names, self._idle = self._idle, None
        else:
            self._keep(None)
            names = self._send(function)
        pending: deque[tuple[Item, Future[Result]]] = deque()
        for item in items:
            pending.append((item, self._submit(function, item)))
            while len(pending) > TASKS_PER_THREAD * max(self._threads(), 1):
                yield self._result(*pending.popleft())
        while pending:
            yield self._result(*pending.popleft())
        self._keep(names)

    def _keep(self, names: ParcelNames | None) -> None:
        if self._idle:
            self._take_back(self._idle)
        self._idle = names

    def close(self) -> None:
        for future in self._futures:
            future.release()
        for names in list(self._parcels):
            self._take_back(names)
        if self._client.status == "running":
            with suppress(OSError, ValueError):
                self._client.unregister_scheduler_plugin(self._name)

    def _threads(self) -> int:
        with _blaming_the_cluster():
            return sum(self._client.nthreads().values())

    def _send(self, contents: object) -> ParcelNames:
        pickled = packed(contents, self._parcels)
        starts = range(0, len(pickled), PARCEL_BYTES)
        names = tuple(f"{self._name}-{next(self._numbers)}" for _ in starts)
        self._parcels[names] = contents
        for name, start in zip(names, starts, strict=True):
            self._deliver(Parcel(pickled[start : start + PARCEL_BYTES]), name)
        return names

    def _deliver(self, parcel: Parcel, name: str) -> None:
        with _blaming_the_cluster():
            for remaining in reversed(range(_ATTEMPTS)):
                # A worker that dies meanwhile fails the delivery to all of them.
                with suppress(*([OSError] if remaining else [])):
                    self._client.register_plugin(parcel, name)
                    break

    def _take_back(self, names: ParcelNames) -> None:
        del self._parcels[names]
        for name in names if self._client.status == "running" else ():
            with suppress(OSError, ValueError):  # A worker has died, or the parcel never arrived.
                self._client.unregister_worker_plugin(name)

    def _submit(self, function: Callable[[Item], Result], item: Item) -> Future[Result]:
        """The item is copied now, since its iterator may fill the same buffers again."""
        task = packed((function, item), self._parcels)
        # Dask advises scattering a large argument, but then it would be lost with its worker.
        quiet = {"distributed.admin.large-graph-warning-threshold": 2**62}
        with _blaming_the_cluster(), dask.config.set(quiet):
            future: Future[Result] = self._client.submit(
                measure, task, current_mode(), shared_seed(), pure=False
            )
        self._futures.add(future)
        return future

    def _result(self, item: Item, future: Future[Result]) -> tuple[Item, Result]:
        """What the function raised on a worker is raised here, as itself."""
        try:
            result = future.result()
        except (KilledWorker, CancelledError, ImportError) as error:
            raise _cluster_error(error) from None
        self._futures.remove(future)
        return item, result


@contextmanager
def _blaming_the_cluster() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # A closed client raises a bare Exception.
        raise _cluster_error(error) from None


def _cluster_error(error: BaseException) -> ClusterError:
    if isinstance(error, KilledWorker):
        return ClusterError("every worker that ran one of the samples died; is memory too small?")
    if isinstance(error, ImportError):
        return ClusterError(f"expected the cluster to have the caller's packages: {error}")
    reason = str(error).partition("\n")[0]
    return ClusterError(f"lost the Dask scheduler: {reason}")
