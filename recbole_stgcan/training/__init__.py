"""The training loop, its checkpoints, and the experiment that writes a run directory."""
