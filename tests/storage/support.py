"""A log with one distinctive user, and helpers that search files for that user's data."""

import time

import pandas as pd

import recbole_stgcan
from recbole_stgcan.dataset_prep.simulate import simulate_city

USER = "ada-lovelace"
SIMULATED_LOG = simulate_city(users=15, venues=20, checkins=500, seed=3).astype({"user_id": str, "venue_id": str})
# The earliest and most distant venue, with a unique category, so that it affects every statistic of the training rows.
HOME = {"venue_id": "her-own-flat", "latitude": 36.987654, "longitude": 140.123456, "category": "Hermitage"}
HOME_VISITS = pd.DataFrame([HOME] * 3).assign(
    user_id=USER, time=SIMULATED_LOG["time"].min() - pd.to_timedelta([9, 8, 7], "D")
)
LOG = pd.concat(
    [HOME_VISITS, SIMULATED_LOG.assign(user_id=SIMULATED_LOG["user_id"].replace({"1": USER}))], ignore_index=True
)
USER_VISITS = LOG[LOG["user_id"] == USER]
OTHER_VISITS = LOG[LOG["user_id"] != USER]
MARKERS = {
    "user": [USER.encode()],
    "venue": [b"her-own-flat"],
    "category": [b"Hermitage"],
    "latitude": [b"36.987654", *(pd.Series([36.987654]).to_numpy(order).tobytes() for order in ("<f8", ">f8"))],
}


def read_files(directory):
    """Return the contents of all files under `directory`, with Parquet decompressed."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return b"\n".join(
        pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else path.read_bytes() for path in paths
    )


def find_markers(directory):
    """Return the names of the MARKERS whose bytes occur in any file under `directory`."""
    content = read_files(directory)
    return [name for name, encodings in MARKERS.items() if any(encoding in content for encoding in encodings)]


def train_run(model, directory, source=LOG, name="run", **options):
    options = {"data_path": str(directory / "dataset"), "output": directory / name, "epochs": 1} | options
    return recbole_stgcan.train(model, "log", source=source, **options)


def compute_scores(recommender):
    return (
        recommender.recommend(k=99, time=LOG["time"].max() + pd.Timedelta(hours=1))
        .set_index(["user", "venue"])["score"]
        .sort_index()
    )


def create_visit(user, offset_s):
    """Return a visit to a known venue, `offset_s` seconds from now."""
    visit = SIMULATED_LOG.iloc[0].to_dict()
    return visit | {"user_id": user, "time": pd.Timestamp(int(time.time()) + offset_s, unit="s", tz="UTC")}


def append_visits(log, *visits):
    return pd.concat([log, pd.DataFrame(visits)], ignore_index=True)
