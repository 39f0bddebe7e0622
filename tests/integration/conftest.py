import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def isolate_recbole_side_effects(tmp_path, monkeypatch):
    """RecBole writes to the working directory, parses sys.argv, and changes global state."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script.py"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Config overwrites it.
    with torch.autograd.set_detect_anomaly(False):  # Importing RecBole's sequential models enables it.
        yield
