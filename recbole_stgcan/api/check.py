"""The `check` command: data leakage and consistency checks for a model."""

import logging
from dataclasses import dataclass
from typing import Any

from recbole_stgcan.api.job_config import JobConfig
from recbole_stgcan.config.registry import build_settings
from recbole_stgcan.errors import UserError, describe_error

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`.

    Attributes:
        checks: The names of all checks that ran.
        failures: The cause of each failure, by check name.
        skipped: The reason why each inapplicable check was skipped, by check name.
    """

    checks: list[str]
    failures: dict[str, str]
    skipped: dict[str, str]

    @property
    def has_passed(self) -> bool:
        """Whether every check passed."""
        return not self.failures


def check(model: str | type | None = None, **settings: Any) -> CheckReport:
    """Train a model on a small simulated dataset and test it for data leakage.

    Args:
        model: The model to check, as a name, a `module:Class` path or a class. The default is STGCAN.
        **settings: These values override the model's default settings. `protocol` and the split settings, such as
            `split_ratios`, apply to the simulated dataset.

    Returns:
        The names of the checks, and the cause of each failure.

    Raises:
        UserError: The model or a setting is invalid, or `dataset` or `source` is given.
    """
    config = JobConfig.from_arguments(model, None, settings)
    if config.dataset or config.source is not None:
        raise UserError("check simulates its own dataset. Omit --dataset and --source.")
    model_settings = build_settings(config.model, config.overrides | {"dataset": "check"})

    from recbole_stgcan.checking.model_checks import ModelChecks
    from recbole_stgcan.threads import use_torch_threads

    model_checks = ModelChecks(model_settings)
    failures = {}
    training_logger = logging.getLogger("recbole_stgcan.training")
    previous_level = training_logger.level
    training_logger.setLevel(logging.WARNING)
    try:
        with use_torch_threads(1):
            # Outside the inner `try`, so that a model that cannot be trained raises with its own traceback.
            model_checks.get_trained_experiment(model_checks.dataset, True)
            for check_name, run_check in model_checks.get_checks().items():
                try:
                    if not all(results := list(run_check())):
                        failures[check_name] = f"failed in {results.count(False)} of {len(results)} cases"
                except Exception as error:
                    logger.debug("%s", check_name, exc_info=True)
                    failures[check_name] = describe_error(error)
    finally:
        training_logger.setLevel(previous_level)
    return CheckReport(list(model_checks.get_checks()), failures, model_checks.skipped_checks)
