"""STGCAN (Wang et al., IJCAI 2022). Docstrings and comments use the symbols of docs/models/stgcan.md."""

from recbole_stgcan.models.stgcan.model import STGCAN
from recbole_stgcan.models.stgcan.state import STGCANState

__all__ = ["STGCAN", "STGCANState"]
