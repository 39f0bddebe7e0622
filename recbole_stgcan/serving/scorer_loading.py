"""Loads the scorer of a run or of a model that needs no training. Only CountNet's works without torch."""

from typing import Any

from recbole_stgcan.config.model_settings import CountNetSettings
from recbole_stgcan.config.settings import Settings
from recbole_stgcan.countnet.network import load_pretrained_weights
from recbole_stgcan.countnet.scorer import CountNetScorer
from recbole_stgcan.data.dataset import Dataset
from recbole_stgcan.dependencies import import_training_object
from recbole_stgcan.discovery.network import load_discovery_weights
from recbole_stgcan.discovery.scorer import DiscoveryScorer
from recbole_stgcan.errors import UserError
from recbole_stgcan.ranking.scorer import Scorer
from recbole_stgcan.storage.run import DISCOVERY_WEIGHTS_FILE, Run


def load_run_scorer(run: Run, device_settings: dict[str, Any]) -> tuple[Scorer, Dataset]:
    """Load the scorer with which a finished run serves, and its dataset.

    Args:
        run: The run.
        device_settings: Overrides of `threads`, `use_gpu` and `gpu_id`.

    Raises:
        UserError: If the run is unfinished or corrupt, or its model needs libraries that are not installed.
    """
    thread_count = run.settings.replace(**{"threads": None} | device_settings).threads
    if run.settings.model != "CountNet":
        model, dataset = import_training_object("models.loading:load_model")(run, True, device_settings)
        return model.create_scorer(thread_count), dataset
    assert isinstance(run.settings, CountNetSettings)
    weights_file, dataset = run.select_weights(for_serving=True)
    weights = {name.removeprefix("network."): array for name, array in run.load_weights(weights_file).items()}
    return CountNetScorer(run.settings, weights, thread_count), dataset


def load_discovery_scorer(
    settings: Settings, run: Run | None, within_days: int, device_settings: dict[str, Any]
) -> DiscoveryScorer:
    """Return the discovery scorer with the tuned weights of `run`, or else with the pretrained ones.

    Raises:
        UserError: If the model of `settings` is not CountNet, or the run is damaged.
    """
    if not isinstance(settings, CountNetSettings):
        raise UserError(f"--within_days requires the model CountNet, got {settings.model}.")
    weights = run.load_weights(DISCOVERY_WEIGHTS_FILE) if run and settings.within_days else load_discovery_weights()
    thread_count = settings.replace(**{"threads": None} | device_settings).threads
    return DiscoveryScorer(settings, weights, within_days, thread_count)


def load_pretrained_scorer(settings: Settings, dataset: Dataset) -> Scorer:
    """Return the scorer of the pretrained CountNet, or of a model that has no weights.

    Raises:
        UserError: If the model needs training, or libraries that are not installed.
    """
    if settings.model != "CountNet":
        model = import_training_object("models.loading:build_untrained_model")(settings, dataset)
        return model.create_scorer(settings.threads)
    assert isinstance(settings, CountNetSettings)
    return CountNetScorer(settings, load_pretrained_weights(), settings.threads)
