"""The Ray Tune searcher: Optuna proposes the trials, and the trial store records them."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from ray.tune.search import Searcher

from recbole_stgcan.config.settings import Settings
from recbole_stgcan.tuning.search_space import Dimension, SearchSpace
from recbole_stgcan.tuning.trial_store import Trial, TrialStatus, TrialStore

logger = logging.getLogger(__name__)

RANDOM_TRIAL_COUNT = 5  # Optuna samples at random until this many trials have completed.


class ResumableSearcher(Searcher):
    """Proposes the defaults first, then the trials that an earlier search left unfinished, then Optuna's samples.

    The Optuna study is in memory only. It is rebuilt from the store when a search resumes.

    Args:
        store: The trial store, which is updated and saved on every event.
        settings: The settings that the trials start from.
        space: The search space.
    """

    def __init__(self, store: TrialStore, settings: Settings, space: SearchSpace) -> None:
        super().__init__(metric="best_score", mode="max")
        self.store = store
        self.space = space
        self.distributions = {key: _create_distribution(dimension) for key, dimension in space.items()}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = (settings.seed + len(store.trials)) % 2**32  # A resumed search must not repeat its samples.
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIAL_COUNT)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)
        if not store.trials:
            store.trials.append(Trial(number=0, settings={key: getattr(settings, key) for key in space}))
        self.queued_trials = [trial for trial in store.trials if trial.status == TrialStatus.UNFINISHED]
        # Both are keyed by Ray's trial id. Only the trials that this study sampled have an Optuna trial.
        self.started_trials: dict[str, Trial] = {}
        self.optuna_trials: dict[str, optuna.Trial] = {}
        for trial in store.completed_trials:
            self._add_to_study(trial)

    def suggest(self, trial_id: str) -> dict[str, Any]:
        """Return the `config` of the next trial: its number and its searched settings."""
        if self.queued_trials:
            trial = self.queued_trials.pop(0)
        else:
            proposal = self.optuna_trials[trial_id] = self.study.ask(self.distributions)
            settings = {key: _decode_sample(self.space[key], sample) for key, sample in proposal.params.items()}
            trial = Trial(number=len(self.store.trials), settings=settings)
            self.store.trials.append(trial)
        self.started_trials[trial_id] = trial
        self.store.save()
        return {"number": trial.number, "settings": trial.settings}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Record the progress that a trial reports after an epoch."""
        trial = self.started_trials[trial_id]
        trial.validation_scores = result["validation_scores"]
        trial.seconds = result["seconds"]
        trial.node = result["node"]
        self.store.save()

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Record a trial's final status, and report its score to Optuna. A failed trial scores 0."""
        trial = self.started_trials[trial_id]
        if error or not result:
            trial.status = TrialStatus.FAILED
            trial.error = "The trial's process terminated unexpectedly, most likely out of memory."
            self.store.save()
        else:
            trial.status = TrialStatus(result.get("status", TrialStatus.STOPPED_EARLY))
            trial.error = result.get("error", "")
            self.on_trial_result(trial_id, result)
        if trial_id in self.optuna_trials:
            self.study.tell(self.optuna_trials.pop(trial_id), trial.best_score or 0.0)
        else:
            self._add_to_study(trial)
        summary = trial.error or f"valid {trial.best_score:.4f} after {len(trial.validation_scores)} epochs"
        logger.info("trial %d %s: %s", trial.number, trial.status, summary)

    def save(self, checkpoint_path: str) -> None:
        """Write the empty file that Ray Tune expects. The state is in the trial store."""
        Path(checkpoint_path).touch()

    def _add_to_study(self, trial: Trial) -> None:
        """Report a completed trial that this study did not sample."""
        with suppress(ValueError):  # The defaults may lie outside the search space.
            samples = {
                key: values.index(trial.settings[key]) if distribution == "choice" else trial.settings[key]
                for key, (distribution, values) in self.space.items()
            }
            score = trial.best_score or 0.0
            self.study.add_trial(optuna.create_trial(params=samples, distributions=self.distributions, value=score))


def _create_distribution(dimension: Dimension) -> BaseDistribution:
    """Return Optuna's distribution for a dimension. A choice is sampled by index, since it may not be a scalar."""
    if dimension.distribution == "choice":
        return CategoricalDistribution(range(len(dimension.values)))
    if dimension.distribution == "randint":
        return IntDistribution(*dimension.values)
    return FloatDistribution(*dimension.values, log=dimension.distribution == "loguniform")


def _decode_sample(dimension: Dimension, sample: Any) -> Any:
    """Convert Optuna's sample to a setting value. A float is rounded to three significant digits within the bounds."""
    if dimension.distribution == "choice":
        return dimension.values[sample]
    low, high = dimension.values
    return sample if dimension.distribution == "randint" else min(max(float(f"{sample:.3g}"), low), high)
