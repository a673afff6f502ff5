"""Maps a function over batches on all cores, in order and in bounded memory.

The workers are forks. They share the tokenizer's and the libraries' memory with this process, and
do not import the main module again, which a notebook or a script without a guard could not bear.
"""

import collections
import contextlib
import gc
import itertools
import math
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from lockstep._errors import PreparationError

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_BATCHES_PER_WORKER = 3

# Is set only in a worker.
_function: Callable[[Any], Any]


def count_cores() -> int:
    """Counts the cores that this process may use, within the quota of its container."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    # A fork lacks the threads of the tokenizer's pool, and would wait for them.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A collection writes to each object that it visits, and so would copy the parent's pages.
    gc.freeze()
    gc.set_threshold(10_000)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _work(batch: Any) -> Any:
    return _function(batch)


def _map_in_pool(
    pool: ProcessPoolExecutor, batches: Iterator[Any], most_pending: int
) -> Iterator[Any]:
    pending: collections.deque[Future[Any]] = collections.deque()
    for batch in batches:
        with warnings.catch_warnings():
            # Python warns of any fork beside threads. The workers do not use what those do.
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            pending.append(pool.submit(_work, batch))
        if len(pending) == most_pending:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def map_on_all_cores(
    function: Callable[[Batch], Result], batches: Iterator[Batch]
) -> Generator[Result, None, None]:
    """Yields what `map` would, and raises the error that `map` would raise first."""
    failures: list[PreparationError] = []

    def until_failure() -> Iterator[Batch]:
        try:
            yield from batches
        except PreparationError as error:
            failures.append(error)

    # A daemon, such as a worker of another pool, may have no children.
    may_fork = hasattr(os, "fork") and not multiprocessing.current_process().daemon
    rest = until_failure()
    first = list(itertools.islice(rest, count_cores() if may_fork else 1))
    if len(first) < 2:
        yield from map(function, itertools.chain(first, rest))
    else:
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(len(first), context, _start_worker, (function,))
        try:
            most_pending = len(first) * _BATCHES_PER_WORKER
            yield from _map_in_pool(pool, itertools.chain(first, rest), most_pending)
        except BrokenProcessPool as error:
            raise PreparationError(
                "a process that was tokenising has died, perhaps for lack of memory; free some, "
                "or allow fewer cores with `taskset`"
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)
    if failures:
        raise failures[0]
