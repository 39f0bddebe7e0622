"""Print the request latency of a loaded Recommender as JSON. Usage: serving.py RUN_DIRECTORY_OR_LOG."""

import json
import statistics
import sys
import timeit
from functools import partial
from pathlib import Path
from typing import Any

from recbole_stgcan import Recommender

path = Path(sys.argv[1])
recommender = Recommender(path) if path.is_dir() else Recommender(source=path)
all_users = recommender.recommend(k=1)["user"].unique().tolist()
users = all_users[:: max(len(all_users) // 1083, 1)][:1083]  # NYC has 1,083 users.
recommender.recommend(users[0], time="2030-01-01T08:30")


def measure_latencies_ms(user_ids: list[str], **options: Any) -> list[float]:
    """Return the latency of one request for each user."""
    return [1000 * timeit.timeit(partial(recommender.recommend, user, **options), number=1) for user in user_ids]


latencies_ms = measure_latencies_ms(users)
metrics = {
    "one_ms": statistics.median(latencies_ms),
    "one_at_a_time_ms": statistics.median(measure_latencies_ms(users[:200], time="2030-01-01T08:30")),
    "together_seconds": min(timeit.repeat(lambda: recommender.recommend(users), number=1, repeat=3)),
}
print(json.dumps(metrics))
