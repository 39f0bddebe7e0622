"""Print the validation MRR of STGCANPlus without each feature group.

Protocol: four epochs on the Tokyo subset and Gowalla New York under `user_ratio`; no test query is ranked.

    python benchmarks/plus_ablation.py --sources DIR
"""

from typing import Any

import torch
from common import create_parser, get_dataset_options

from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.features.schema import FEATURE_GROUPS
from recbole_stgcan.training.experiment import Experiment

VARIANTS: dict[str, dict[str, Any]] = {
    "STGCANPlus": {},
    **{f"without {group}": {"without": [group]} for group in [*dict.fromkeys(FEATURE_GROUPS.values()), "attention"]},
    "with STGCAN's user neighbours": {"use_tkg": True},
}
# The effect of one group is below the sampling error of leave_one_out. user_ratio has four times as many queries.
TRAINING_OPTIONS = {"protocol": "user_ratio", "epochs": 4, "eval_step": 4}

if __name__ == "__main__":
    arguments = create_parser(__doc__).parse_args()
    torch.set_num_threads(1)
    for dataset_name in ("tky", "gowalla"):
        job_config = JobConfig.from_arguments(
            "STGCANPlus", None, get_dataset_options(arguments, dataset_name) | TRAINING_OPTIONS
        )
        settings, dataset = job_config.load_dataset(job_config.resolve_settings())
        for label, overrides in VARIANTS.items():
            metrics = Experiment(settings.replace(**overrides), dataset).trainer.fit()
            print(dataset_name, label, metrics["mrr"], sep="\t")
