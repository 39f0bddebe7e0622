"""Run the same hyperparameter search for every learned model, maximizing validation MRR on the Tokyo subset.

Protocol: greedy coordinate search with eight trials; no test query is ranked. The trials are the defaults, the
alternative loss, and two each for the learning rate, the weight decay, and the dropout (or else the embedding size):
an increase, then a second increase if the first improved MRR and a decrease otherwise. Each trial starts from the
best settings so far. The best trial defines the model's defaults; results/search.json records the initial settings.

    python benchmarks/search.py --sources DIR
"""

from collections.abc import Callable
from typing import Any, get_args

import torch
from common import COUNT_BASELINES, create_parser, get_dataset_options, load_results, save_result

from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.config.registry import MODEL_GROUPS
from recbole_stgcan.training.experiment import Experiment

# CountNet is excluded because it is compared with its pretrained weights.
SEARCHED_MODELS = [model for model in MODEL_GROUPS["all"] if model not in (*COUNT_BASELINES, "CountNet")]
# Setting -> (increase, decrease). The search covers the first three settings that a model has.
SEARCH_STEPS: dict[str, tuple[Callable[[float], float], Callable[[float], float]]] = {
    "learning_rate": (lambda rate: rate * 2, lambda rate: rate / 2),
    "weight_decay": (lambda decay: max(decay * 3, 0.1), lambda decay: decay / 3 or 0.02),
    "dropout_prob": (lambda probability: probability + 0.15, lambda probability: max(probability - 0.15, 0)),
    "embedding_size": (lambda size: size * 3 // 2, lambda size: size * 2 // 3),
}


def get_best_settings(trials: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the settings of the first trial with the highest validation MRR."""
    return max(trials, key=lambda trial: trial["valid_mrr"])["settings"]


def search_hyperparameters(model: str, job_config: JobConfig) -> list[dict[str, Any]]:
    """Search the settings of `model`, and return each trial's settings, validation MRR and best epoch."""
    defaults, dataset = job_config.load_dataset(job_config.resolve_settings(model))
    setting_names = [name for name in SEARCH_STEPS if hasattr(defaults, name)][:3]
    trials: list[dict[str, Any]] = []

    def run_trial(settings: dict[str, Any]) -> bool:
        """Train with `settings`, and return whether they improved the best validation MRR."""
        trainer = Experiment(defaults.replace(**settings), dataset).trainer
        trainer.fit()
        progress = trainer.progress
        trials.append({"settings": settings, "valid_mrr": progress.best_valid["mrr"], "epoch": progress.best_epoch})
        print(model, trials[-1], flush=True)
        return get_best_settings(trials) is settings

    def apply_step(name: str, step: Callable[[float], float]) -> dict[str, Any]:
        settings = get_best_settings(trials)
        return settings | {name: round(step(settings[name]), 4)}

    run_trial(defaults.model_dump(include={"loss_type", *setting_names}))
    (loss_type,) = set(get_args(type(defaults).model_fields["loss_type"].annotation)) - {
        trials[0]["settings"]["loss_type"]
    }
    run_trial(get_best_settings(trials) | {"loss_type": loss_type})
    for name in setting_names:
        increase, decrease = SEARCH_STEPS[name]
        has_improved = run_trial(apply_step(name, increase))
        run_trial(apply_step(name, increase if has_improved else decrease))
    return trials


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--models", nargs="+", default=SEARCHED_MODELS, choices=SEARCHED_MODELS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    # user_ratio has four times the validation queries of leave_one_out.
    job_config = JobConfig.from_arguments(
        None, None, get_dataset_options(arguments, "tky") | {"protocol": "user_ratio"}
    )
    for model in arguments.models:
        if model not in load_results("search"):
            save_result("search", model, search_hyperparameters(model, job_config))
