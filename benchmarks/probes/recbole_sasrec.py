"""Print the throughput of RecBole's SASRec with RecBole's loader and trainer, extrapolated from 30 batches.

python benchmarks/probes/recbole_sasrec.py DATA_PATH DATASET
"""

import itertools
import json
import statistics
import sys
import time
import timeit

import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.sequential_recommender import SASRec
from recbole.trainer import Trainer

import recbole_stgcan  # noqa: F401  (only for the shims that let RecBole start on NumPy 2)

BATCH_SIZE = 256
BATCH_COUNT = 30

dataset_name = sys.argv.pop()
data_path = sys.argv.pop()
settings = {
    "data_path": data_path,
    "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
    "MAX_ITEM_LIST_LENGTH": 100,
    "train_batch_size": BATCH_SIZE,
    "train_neg_sample_args": None,
    "use_gpu": False,
}
config = Config("SASRec", dataset_name, config_dict=settings)
train_loader, _, test_loader = data_preparation(config, create_dataset(config))
model = SASRec(config, train_loader.dataset)
trainer = Trainer(config, model)
trainer._train_epoch(itertools.islice(train_loader, 2), 0)


def measure_throughput() -> float:
    """Return the training targets per second over `BATCH_COUNT` batches."""
    start_s = time.perf_counter()
    trainer._train_epoch(itertools.islice(train_loader, BATCH_COUNT), 0)
    return BATCH_SIZE * BATCH_COUNT / (time.perf_counter() - start_s)


targets_per_second = measure_throughput()
torch.autograd.set_detect_anomaly(False)  # Importing RecBole's sequential models enables it.
metrics = {"targets_per_second": targets_per_second, "unchecked_targets_per_second": measure_throughput()}

query = test_loader.dataset[[0]]
model.eval()
with torch.no_grad():
    forward_ms = 1000 * statistics.median(timeit.repeat(lambda: model.full_sort_predict(query), number=1, repeat=300))
print(json.dumps(metrics | {"epoch_seconds": len(train_loader.dataset) / targets_per_second, "forward_ms": forward_ms}))
