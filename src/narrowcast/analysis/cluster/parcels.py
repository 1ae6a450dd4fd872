"""Objects that stay on a Dask cluster's workers, and the tasks that use them there.

A parcel is a worker plugin, so the scheduler hands it to every worker once, and to any that joins
later. A task therefore depends on nothing that is lost with a worker, and may run anywhere. One
message holds less than 2 GiB, so a large object takes several parcels.
"""

import asyncio
import io
import pickle
import threading
from collections.abc import Mapping
from typing import Any

import cloudpickle
from distributed import Scheduler, SchedulerPlugin, WorkerPlugin, get_worker

from narrowcast.api.compiling.draws import same_draws
from narrowcast.errors import OperandTypeError
from narrowcast.ir import math_mode
from narrowcast.support.float_mode import in_default_mode
from narrowcast.support.threads import MOST_THREADS, set_num_threads, thread_count

PARCEL_BYTES = 2**27

ParcelNames = tuple[str, ...]
"""Those of the parcels that hold one object."""

_running = threading.Lock()
"""A worker runs one task at a time, on all of its threads, so a parcel needs no lock."""


def packed(value: object, parcels: Mapping[ParcelNames, object]) -> bytes:
    """A pickle in which what has been sent as parcels is only their names."""
    names = {id(contents): name for name, contents in parcels.items()}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> ParcelNames | None:
            return names.get(id(part))

    try:
        Pickler(file := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise OperandTypeError(
            f"expected a program, a metric and samples that can be sent to a cluster: {error}"
        ) from None
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, names: ParcelNames) -> Any:
        plugins: Any = get_worker().plugins
        return plugins[names[0]].opened([plugins[name] for name in names[1:]])


class Parcel(WorkerPlugin):
    def __init__(self, piece: bytes) -> None:
        self._pickled, self._contents = io.BytesIO(piece), None

    def opened(self, others: list["Parcel"]) -> Any:
        """A task opens it, since reading a model would hold up the worker's event loop."""
        if not self._pickled.closed:
            self._pickled.seek(0, io.SEEK_END)
            for other in others:  # Each is emptied at once, so that joining them takes no room.
                self._pickled.write(other._pickled.getvalue())
                other._pickled = io.BytesIO()
            self._pickled.seek(0)
            self._contents = _Unpickler(self._pickled).load()
            self._pickled.close()
        return self._contents


@in_default_mode
def measure(task: bytes, mode: str, seed: int | None) -> Any:
    """Run a function on an item, as the caller would. Dask's dashboard shows this name."""
    with _running, math_mode(mode), same_draws(seed):
        before = thread_count()
        set_num_threads(min(get_worker().state.nthreads, MOST_THREADS))
        try:
            function, item = _Unpickler(io.BytesIO(task)).load()
            return function(item)
        finally:
            set_num_threads(before)


class Sweeper(SchedulerPlugin):
    """Takes back the parcels of a client that was killed before it could."""

    def __init__(self, name: str, client: str) -> None:
        self.name, self._client = name, client

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            self._sweeping = asyncio.create_task(self._sweep(scheduler))

    async def _sweep(self, scheduler: Scheduler) -> None:
        names = [name for name in scheduler.worker_plugins if name.startswith(self.name)]
        removals = (scheduler.unregister_worker_plugin(None, name) for name in names)
        await asyncio.gather(*removals, return_exceptions=True)
        scheduler.remove_plugin(self.name)
