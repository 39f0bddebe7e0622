"""`python -m recbole_stgcan.warm_up` compiles and caches the Numba kernels of CountNet and of STGCAN."""

from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import recbole_stgcan
from recbole_stgcan.dataset_prep.simulate import simulate_city
from recbole_stgcan.serving.recommender import Recommender


def compile_serving_kernels() -> None:
    """Send requests that reach candidate generation, the distance fallback and the incremental index."""
    log = simulate_city(users=20, venues=20, checkins=400, seed=0).sort_values("time")
    recommender = Recommender(source=log[:-1])
    recommender.recommend(k=1000)
    recommender.recommend(within_days=1)
    recommender.observe(log[-1:])
    recommender.recommend(k=1000)
    recommender.recommend(within_days=1)


def compile_stgcan_kernels() -> None:
    """Train and evaluate STGCAN on a small simulated log."""
    log = simulate_city(users=20, venues=20, checkins=400, seed=0)
    with TemporaryDirectory() as directory:
        recbole_stgcan.train(
            "STGCAN", "city", source=log, data_path=directory, output=Path(directory, "run"), epochs=1, use_gpu=False
        )


if __name__ == "__main__":
    compile_serving_kernels()
    if find_spec("recbole"):  # The serving-only install has no training.
        compile_stgcan_kernels()
