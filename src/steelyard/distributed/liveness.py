"""Waits for the other ranks for as long as they are alive, so that a busy rank is not mistaken for a frozen one.

Each rank runs a `TCPStore`, whose server is a C++ thread. That thread answers even while the rank holds the GIL, and
stops when its process or host freezes. Ranks count their arrivals in rank 0's store. A collective cannot be used for
waiting, because a pending one cannot be cancelled. Nothing runs between two waits, so a rank is free to exit then.
"""

import ipaddress
import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from steelyard.errors import SteelyardError

Address = tuple[str, int]
LONGEST_WAIT = timedelta(hours=6)  # for a rank that is alive, which may be in a deadlock
STOPPED = "has stopped. See its output"
_CONNECT_SECONDS = 10
_SHORTEST_POLL = 0.0002
_LONGEST_POLL = 0.1


class Meetings:
    """A barrier that watches the other ranks. Every rank must make one at the same time.

    Attributes:
        timeout: The seconds for which a rank may be silent.
        unreachable: The ranks to which some rank could not connect. `wait` works only if there are none.
    """

    def __init__(self, rank: int, timeout: float, all_gather: Callable[[Any], list[Any]]) -> None:
        self.rank = rank
        self.timeout = timeout
        self._server = _store("localhost", 0, is_master=True, use_libuv=sys.platform != "win32")
        self._addresses: list[Address] = all_gather((_own_host(), self._server.port))
        self._size = len(self._addresses)
        self._arrivals = 0  # the count over all ranks at which the current meeting is complete
        next_rank = (rank + 1) % self._size
        connect_seconds = min(_CONNECT_SECONDS, timeout / 4)
        failed = [other for other in {0, next_rank} if not _accepts(self._addresses[other], connect_seconds)]
        self.unreachable = sorted(set(itertools.chain.from_iterable(all_gather(failed))))
        self._counter = self._server if rank == 0 else None

    def wait(self) -> None:
        """Returns once all ranks have called it. A collective must follow, so that rank 0 stays until all know."""
        self._arrivals += self._size
        met: Future[None] = Future()
        # A call to a frozen store never returns, so another thread makes those calls.
        counting = threading.Thread(target=self._arrive, args=(met,), daemon=True)
        counting.start()
        try:
            self._watch(met)
        finally:
            met.cancel()
            counting.join(3 * _LONGEST_POLL)  # a thread that leaves torch's code while Python exits would abort it

    def _arrive(self, met: Future[None]) -> None:
        """Counts this rank in, and completes `met` when all have come. It ends early if `met` is cancelled."""
        start = time.monotonic()
        error = None
        try:
            self._counter = self._counter or _store(*self._addresses[0])
            arrivals = self._counter.add("arrivals", 1)
            while arrivals < self._arrivals and not met.cancelled():
                waited = time.monotonic() - start  # the longer the wait, the less often it polls
                time.sleep(min(_SHORTEST_POLL + waited / 20, _LONGEST_POLL))
                arrivals = self._counter.add("arrivals", 0)
        except RuntimeError:
            error = _lost(0, STOPPED)
        if met.set_running_or_notify_cancel():
            if error:
                met.set_exception(error)
            else:
                met.set_result(None)

    def _watch(self, met: Future[None]) -> None:
        """Asks the other ranks in turn whether they are alive, until `met` is done."""
        pause = min(1.0, self.timeout / (10 * self._size))
        deadline = time.monotonic() + max(LONGEST_WAIT.total_seconds(), self.timeout)
        others = itertools.cycle((self.rank + offset) % self._size for offset in range(1, self._size))
        while not wait([met], pause).done:
            self._check_alive(next(others), met)
            if time.monotonic() > deadline:
                raise SteelyardError(
                    "Another rank is alive, but has kept this one waiting for over six hours. If it is only slow, "
                    "set rank_timeout to more than it needs. Otherwise, see its output."
                )
        met.result()

    def _check_alive(self, other: int, met: Future[None]) -> None:
        # Tries are counted instead of timed, so that a job can continue after all of its ranks were suspended.
        seconds = min(self.timeout / 4, 5.0)
        for _ in range(round(self.timeout / seconds)):
            try:
                if _answers(self._addresses[other], seconds) or met.done():
                    return
            except ConnectionRefusedError:
                raise _lost(other, STOPPED) from None
        problem = f"has been silent for {self.timeout:g} seconds. Check its process and its host, or raise rank_timeout"
        raise _lost(other, problem)


def _store(host: str, port: int, **options: Any) -> Any:
    return dist.TCPStore(host, port, **options)  # type: ignore[attr-defined]


def _lost(rank: int, problem: str) -> SteelyardError:
    return SteelyardError(f"Another rank {problem}. (It is rank {rank}.)")


def _answers(address: Address, seconds: float) -> bool:
    """Whether a store's thread is running. The OS accepts a connection anyway, but only that thread closes it."""
    start = time.monotonic()
    try:
        with socket.create_connection(address, seconds) as connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
    except ConnectionRefusedError:
        raise
    except OSError:  # such as "no route to host", which is raised at once and may be temporary
        time.sleep(max(start + seconds - time.monotonic(), 0))
        return False
    return True


def _accepts(address: Address, seconds: float) -> bool:
    try:
        socket.create_connection(address, seconds).close()
    except OSError:
        return False
    return True


def _own_host() -> str:
    """Returns the address from which this host reaches the main one, since a host's name may not resolve."""
    main = os.environ.get("MASTER_ADDR")
    if main:
        with suppress(OSError):
            family, kind, _, _, address = socket.getaddrinfo(main, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as route:
                route.connect(address)  # this only looks the route up, and sends nothing
                own = route.getsockname()[0]
            return main if ipaddress.ip_address(own).is_loopback else own
    return socket.gethostname()
