"""RecBole's own models and configuration keys: their defaults, and why some are not supported on check-in data.

RecBole's files are read without importing it. If it is not installed, it contributes no models and no defaults.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from recbole_stgcan.files import read_yaml

_UNSUPPORTED_MODELS = {
    **dict.fromkeys(
        ["DIN", "DIEN", "FDSA", "GRU4RecF", "GRU4RecKG", "KSR", "S3Rec", "SASRecF"],
        "it needs feature columns or pretrained entity embeddings, which check-in data lacks",
    ),
    **dict.fromkeys(
        ["NCL", "RaCT", "RecVAE", "ENMF", "DiffRec", "LDiffRec", "SGL", "SimpleX"], "it needs its own training loop"
    ),
    "FEARec": "it needs every padded history prefix in memory at once",
    "Pop": "it counts a venue only once per batch; use --model=Popular instead",
    "Random": "its scores are random and identical for all users",
}

# The paper's baselines from RecBole, each with its original loss. They can also train with a sampled softmax.
ORIGINAL_LOSSES = {"BPR": "BPR", "TransRec": "BPR", "KGCN": "BCE"}

UNSUPPORTED_KEYS = {
    **dict.fromkeys(
        ["eval_args", "repeatable", "benchmark_filename"],
        "all models are evaluated on the same queries and candidates; select the split with --protocol",
    ),
    **dict.fromkeys(
        [
            "rm_dup_inter",
            "normalize_all",
            "normalize_field",
            "val_interval",
            "user_inter_num_interval",
            "item_inter_num_interval",
        ],
        "it would alter the check-ins; filter them with --min_user_checkins and --min_venue_checkins",
    ),
    **dict.fromkeys(["save_dataset", "save_dataloaders"], "RecBole's caches do not detect changed files"),
    **dict.fromkeys(["nproc", "world_size", "local_rank", "ip", "port", "offset"], "a model trains on one device"),
    "train_neg_sample_args": "each model samples its own negatives; set their number with `negatives`",
}


@cache
def _find_recbole_files(pattern: str) -> list[Path]:
    """Return the files of the installed RecBole package that match a glob pattern."""
    spec = find_spec("recbole")
    return list(Path(spec.origin).parent.glob(pattern)) if spec and spec.origin else []


@cache
def find_recbole_models() -> dict[str, Path]:
    """Return the YAML file with the default settings of each RecBole model, by model name."""
    return {path.stem: path for path in _find_recbole_files("properties/model/*.yaml")}


def read_recbole_common_defaults() -> dict[str, Any]:
    """Return the defaults that RecBole applies to every model and dataset."""
    paths = _find_recbole_files("properties/overall.yaml") + _find_recbole_files("properties/dataset/sample.yaml")
    return {key: value for path in paths for key, value in read_yaml(path).items()}


def is_recbole_model_class(model_class: type) -> bool:
    """Return whether a class is one of the concrete models that RecBole defines."""
    return model_class.__module__.startswith("recbole.") and model_class.__name__ in find_recbole_models()


def format_install_hint() -> str:
    """Return a sentence, with a leading space, on how to install RecBole; an empty string if it is installed."""
    return (
        "" if find_recbole_models() else " RecBole's models need the full install: run `pip install .` in the checkout."
    )


def explain_unsupported_model(name: str) -> str | None:
    """Return the reason why the RecBole model `name` is not supported, or None if it is supported."""
    patterns = (f"model/{family}_recommender/{name.lower()}.py" for family in ("general", "sequential"))
    if name != "KGCN" and not any(map(_find_recbole_files, patterns)):
        return "it needs feature columns or a knowledge-graph task, and only general and sequential models are adapted"
    return _UNSUPPORTED_MODELS.get(name)


def explain_unsupported_key(key: str, owner: str) -> str | None:
    """Return the error message for a RecBole `key` that the model or command `owner` lacks; None for other keys."""
    reasons = UNSUPPORTED_KEYS | {"checkpoint_dir": "a run writes only to its output directory; set it with --output"}
    if key in reasons:
        return f"RecBole's {key} is not supported: {reasons[key]}."
    if key in read_recbole_common_defaults():
        return f"RecBole's {key} has no effect on {owner}. Remove it; --help lists the settings."
    return None
