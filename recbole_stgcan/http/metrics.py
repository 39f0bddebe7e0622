"""Prometheus metrics, stored in memory that the worker processes share.

prometheus-client's own multiprocess mode is not used, because it needs a directory that outlives a killed server and
an environment variable that is set before its import.
"""

import mmap
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

# Any other path has the label "other", because a path may contain an id.
ROUTE_LABELS = (
    "other",
    "/recommendations",
    "/similar",
    "/visits",
    "/places",
    "/users",
    "/health",
    "/ready",
    "/metrics",
)
DURATION_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
_STATUS_CODE_LIMIT = 600
_ROUTE_INDICES = {label: index for index, label in enumerate(ROUTE_LABELS)}
_COUNTER_DESCRIPTIONS = {
    "visits": "New visits that this server acknowledged.",
    "online_queries": "Sampled visits for which the user's top 10 was computed just before the visit was added.",
    "online_hits": "Sampled visits whose venue was in that top 10.",
}
_ROW_DTYPE = np.dtype(
    [
        ("request_counts", float, (len(ROUTE_LABELS), _STATUS_CODE_LIMIT)),
        ("bucket_counts", float, (len(ROUTE_LABELS), len(DURATION_BUCKETS_S) + 1)),
        ("duration_sums_s", float, len(ROUTE_LABELS)),
        ("journal_lag_s", float),
        *((name, float) for name in (*_COUNTER_DESCRIPTIONS, "writes")),
    ]
)


class MetricsTable(Collector):
    """One row of metrics for each worker. A forked process shares the table with its parent.

    A row has one writer at a time, so no lock is needed. It keeps its counts when another worker takes it over.

    Args:
        row_count: The maximum number of concurrent workers.
    """

    def __init__(self, row_count: int = 1) -> None:
        self.rows = np.frombuffer(mmap.mmap(-1, row_count * _ROW_DTYPE.itemsize), _ROW_DTYPE)

    def collect(self) -> Iterator[Metric]:
        """Yield the sum of each counter over the workers, and the largest journal lag."""
        requests = CounterMetricFamily("stgcan_requests", "HTTP responses.", labels=["route", "status"])
        request_counts = self.rows["request_counts"].sum(0)
        for route, status_code in np.argwhere(request_counts).tolist():
            requests.add_metric([ROUTE_LABELS[route], str(status_code)], request_counts[route, status_code])
        yield requests
        durations = HistogramMetricFamily(
            "stgcan_request_duration_seconds", "Time from the request's headers to its response.", labels=["route"]
        )
        bounds = [*map(str, DURATION_BUCKETS_S), "+Inf"]
        cumulative_counts = self.rows["bucket_counts"].sum(0).cumsum(1)
        for route in np.flatnonzero(cumulative_counts[:, -1]).tolist():
            buckets = list(zip(bounds, cumulative_counts[route], strict=True))
            durations.add_metric([ROUTE_LABELS[route]], buckets, self.rows["duration_sums_s"][:, route].sum())
        yield durations
        for name, description in _COUNTER_DESCRIPTIONS.items():
            yield CounterMetricFamily(f"stgcan_{name}", description, self.rows[name].sum())
        yield GaugeMetricFamily(
            "stgcan_journal_lag_seconds",
            "Time since the slowest worker last had every write in the journal.",
            self.rows["journal_lag_s"].max(),
        )

    def render_text(self) -> bytes:
        """Return the metrics in the Prometheus text format."""
        return generate_latest(self)


class WorkerMetrics:
    """Writes row `row_index` of `table`. Each counter must be incremented by one thread only."""

    def __init__(self, table: MetricsTable, row_index: int = 0) -> None:
        self.table = table
        self.row_index = row_index
        self._request_counts = table.rows["request_counts"][row_index]
        self._bucket_counts = table.rows["bucket_counts"][row_index]
        self._duration_sums_s = table.rows["duration_sums_s"][row_index]

    def record_request(self, path: str, status_code: int, duration_s: float) -> None:
        """Count one response."""
        route = _ROUTE_INDICES.get(path, 0)
        self._request_counts[route, status_code] += 1
        self._bucket_counts[route, bisect_left(DURATION_BUCKETS_S, duration_s)] += 1
        self._duration_sums_s[route] += duration_s

    def increment_counters(self, **increments: int) -> None:
        """Add `increments` to the counters `visits`, `online_queries`, `online_hits` and `writes`."""
        for name, increment in increments.items():
            self.table.rows[name][self.row_index] += increment

    def set_journal_lag(self, lag_s: float) -> None:
        """Set the worker's journal lag."""
        self.table.rows["journal_lag_s"][self.row_index] = lag_s

    def count_other_workers_writes(self) -> float:
        """Return the number of write requests that the server's other workers have completed."""
        write_counts = self.table.rows["writes"].tolist()
        return sum(write_counts) - write_counts[self.row_index]
