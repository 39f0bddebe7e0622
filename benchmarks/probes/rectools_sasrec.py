"""Print the training throughput and the best validation MRR of RecTools' SASRec, under leave-one-out.

OTHER_VENV/bin/python benchmarks/probes/rectools_sasrec.py DATASET_DIRECTORY MAX_EPOCHS
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from pytorch_lightning import Callback, Trainer, seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel

MAX_HISTORY_LENGTH = 100
MAX_EPOCHS = int(sys.argv[2])
EARLY_STOPPING_EPOCHS = 5
epoch_seconds: list[float] = []


class EpochTimer(Callback):
    """Appends the duration of each training epoch to `epoch_seconds`."""

    def on_train_epoch_start(self, *_: object) -> None:
        self.start_s = time.perf_counter()

    def on_train_epoch_end(self, *_: object) -> None:
        epoch_seconds.append(time.perf_counter() - self.start_s)


def create_trainer(**_: object) -> Trainer:
    """Return a CPU trainer that times its epochs and writes no output."""
    disabled_outputs = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return Trainer(accelerator="cpu", callbacks=[EpochTimer()], **disabled_outputs)


directory = Path(sys.argv[1])
rows = (
    pd.read_csv(directory / f"{directory.name}.inter", sep="\t", dtype=str)
    .iloc[:, :2]
    .set_axis(["user_id", "item_id"], axis=1)
)
rows = rows.assign(datetime=pd.to_datetime(rows.index, unit="s"), weight=1.0)  # the file is in visit order
reverse_index = rows.groupby("user_id").cumcount(ascending=False)
train = rows[reverse_index >= 2]
valid = rows[reverse_index == 1]
dataset = Dataset.construct(train)
seed_everything(2020, verbose=False)
model = SASRecModel(
    n_factors=40, n_blocks=1, n_heads=1, session_max_len=MAX_HISTORY_LENGTH, loss="sampled_softmax", n_negatives=128,
    batch_size=16, lr=0.005, get_trainer_func=create_trainer,
)  # fmt: skip
valid_mrrs: list[float] = []
while len(valid_mrrs) < MAX_EPOCHS and (
    not valid_mrrs or len(valid_mrrs) - valid_mrrs.index(max(valid_mrrs)) <= EARLY_STOPPING_EPOCHS
):
    model.fit_partial(dataset, min_epochs=1, max_epochs=1)
    ranked = model.recommend(valid["user_id"], dataset, k=200, filter_viewed=False, on_unsupported_targets="ignore")
    valid_mrrs.append(float((1 / valid.merge(ranked, on=["user_id", "item_id"])["rank"]).sum() / len(valid)))

target_count = int(
    (train.groupby("user_id").size() - 1).clip(upper=MAX_HISTORY_LENGTH).sum()
)  # Only each user's last window.
best_index = valid_mrrs.index(max(valid_mrrs))
metrics = {
    "targets_per_second": target_count * len(epoch_seconds) / sum(epoch_seconds),
    "best_valid_mrr": valid_mrrs[best_index],
    "train_seconds_to_best": sum(epoch_seconds[: best_index + 1]),
}
print(json.dumps(metrics))
