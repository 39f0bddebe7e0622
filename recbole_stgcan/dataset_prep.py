"""Mounts the checkout's top-level `dataset_prep/` here. In a wheel the real directory takes precedence."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent.parent / "dataset_prep")]
