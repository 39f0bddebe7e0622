"""Batch prefetching and the torch thread count."""

from functools import partial

import pytest
import torch

from recbole_stgcan.checking.fixtures import generate_random_dataset
from recbole_stgcan.threads import (
    BUFFERED_BATCHES_PER_WORKER,
    map_ranges,
    prefetch_batches,
    use_kernel_threads,
    use_torch_threads,
)
from tests.support import train_experiment


@pytest.mark.parametrize("batch_count", [1, 2, 7, 8, 40])
def test_prefetch_preserves_order_and_bounds_its_buffer(batch_count):
    built = []

    def build_batch(index):
        built.append(index)
        return index

    builders = [partial(build_batch, index) for index in range(batch_count)]
    consumed = []
    with use_torch_threads(4), prefetch_batches(builders, True) as batches:  # 2 of the 4 threads are workers.
        for batch in batches:
            consumed.append(batch)
            assert len(built) - len(consumed) <= 2 * BUFFERED_BATCHES_PER_WORKER
    assert consumed == list(range(batch_count))


def test_prefetch_propagates_worker_exception_and_restores_thread_count():
    with use_torch_threads(2):
        with pytest.raises(ZeroDivisionError), prefetch_batches([lambda: 0, lambda: 1 / 0], True) as batches:
            assert torch.get_num_threads() == 1
            list(batches)
        assert torch.get_num_threads() == 2


@pytest.mark.slow
def test_prefetch_does_not_change_trained_weights():
    def train_weights(thread_count):
        with use_torch_threads(thread_count):
            return train_experiment(
                generate_random_dataset(), "STGCANPlus", epochs=1, train_batch_size=20
            ).model.state_dict()

    torch.testing.assert_close(train_weights(2), train_weights(1), rtol=0, atol=0)


@pytest.mark.parametrize("thread_count", [1, 2, 3, 4])
def test_kernel_threads_cover_each_index_once_and_build_next_batch_ahead(thread_count):
    built_batches = []
    builders = [lambda index=index: built_batches.append(index) or index for index in range(3)]
    with use_torch_threads(thread_count), use_kernel_threads(builders) as batches:
        for expected_batch, batch in zip(range(3), batches, strict=True):
            assert batch == expected_batch
            for count in (1, 2, 17):
                assert [index for part in map_ranges(range, count) for index in part] == list(range(count))
            assert built_batches == list(range(min(batch + 2, 3)))
