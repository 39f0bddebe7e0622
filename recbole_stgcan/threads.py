"""Allocation of CPU threads to torch, to the Numba kernels of a model, and to batch prefetching."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise
from typing import Any

import torch

MAX_PREFETCH_WORKERS = 4  # More workers would only contend for the GIL.
BUFFERED_BATCHES_PER_WORKER = 3
MAX_KERNEL_THREADS = 4  # With more, starting the threads would take longer than their share of a batch.
BUILD_COST = 0.25  # The time to build a batch, relative to the time of its kernel on one thread.


@dataclass
class _KernelThreads:
    """The threads of `map_ranges`: the calling one, which also builds the next batch, and those of `executor`."""

    count: int
    executor: ThreadPoolExecutor
    build_next_batch: Callable[[], object]


_kernel_threads: ContextVar[_KernelThreads | None] = ContextVar("kernel_threads", default=None)


@contextmanager
def use_torch_threads(thread_count: int | None) -> Iterator[None]:
    """Set torch's intra-op thread count inside the context. None keeps the current count."""
    with ExitStack() as cleanup:
        if thread_count and thread_count != torch.get_num_threads():
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(thread_count)
        yield


@contextmanager
def use_kernel_threads[Batch](batch_builders: Sequence[Callable[[], Batch]]) -> Iterator[Iterator[Batch]]:
    """Give torch's threads to `map_ranges` inside the context. Idle torch threads would spin on the same cores.

    Each batch is built during the previous batch's kernel. A prefetching thread would contend for the GIL instead.

    Args:
        batch_builders: One function for each batch.

    Yields:
        An iterator over the batches, in the order of `batch_builders`.
    """
    thread_count = min(torch.get_num_threads(), MAX_KERNEL_THREADS)
    with use_torch_threads(1), ThreadPoolExecutor(thread_count) as executor:
        threads = _KernelThreads(thread_count, executor, lambda: None)

        def iterate_batches() -> Iterator[Batch]:
            builders: list[Callable[[], Any]] = [*batch_builders, lambda: None]
            for build_batch, build_next_batch in pairwise(map(cache, builders)):
                threads.build_next_batch = build_next_batch
                yield build_batch()

        with _kernel_threads.set(threads):
            yield iterate_batches()


def map_ranges[Result](function: Callable[[int, int], Result], count: int) -> list[Result]:
    """Split `range(count)` among the threads of `use_kernel_threads`, or run it as one part outside that context.

    Args:
        function: Takes the start and the stop of one part. It should release the GIL.
        count: The number of indices.

    Returns:
        The result of each part, in order.
    """
    if (threads := _kernel_threads.get()) is None:
        return [function(0, count)]
    # The calling thread gets the smallest part, so that it finishes the next batch as the others finish their parts.
    share = (1 + BUILD_COST) / threads.count
    first_range, *other_ranges = pairwise(
        [0, *(round(count * max(share * part - BUILD_COST, 0)) for part in range(1, threads.count + 1))]
    )
    futures = [threads.executor.submit(function, *bounds) for bounds in other_ranges]
    first_result = function(*first_range)
    threads.build_next_batch()
    return [first_result, *(future.result() for future in futures)]


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function`, which should release the GIL, to each item, on the threads that torch would use."""
    thread_count = min(torch.get_num_threads(), MAX_KERNEL_THREADS, len(items) - 1)
    if thread_count <= 1:
        return list(map(function, items))
    first_result = function(items[0])  # It runs alone, because it fills the caches that all items share.
    with use_torch_threads(1), ThreadPoolExecutor(thread_count) as executor:
        return [first_result, *executor.map(function, items[1:], buffersize=2 * thread_count)]


@contextmanager
def prefetch_batches[Batch](
    batch_builders: Sequence[Callable[[], Batch]], is_enabled: bool
) -> Iterator[Iterator[Batch]]:
    """Build batches in worker threads, ahead of their use.

    The workers take half of torch's threads, up to `MAX_PREFETCH_WORKERS`, until the context exits.

    Args:
        batch_builders: One function for each batch, at least one.
        is_enabled: Whether to prefetch. If False, or if torch has one thread, each batch is built on demand.

    Yields:
        An iterator over the batches, in the order of `batch_builders`. It re-raises a builder's exception.
    """
    worker_count = min(torch.get_num_threads() // 2, MAX_PREFETCH_WORKERS)
    if not is_enabled or worker_count == 0:
        yield (build() for build in batch_builders)
        return
    with use_torch_threads(torch.get_num_threads() - worker_count), ThreadPoolExecutor(worker_count) as executor:
        # The first builder runs alone, because it creates the indexes that all batches share.
        yield chain(
            [batch_builders[0]()],
            executor.map(
                lambda build: build(), batch_builders[1:], buffersize=BUFFERED_BATCHES_PER_WORKER * worker_count
            ),
        )
