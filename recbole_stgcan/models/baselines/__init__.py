"""Baseline models. `docs/models/baselines.md` lists how each one departs from its paper.

Tensor axes: `B` sequences in the batch, `M` steps of a sequence, `Q` query steps, `C` candidates, `D` distinct venues
of a sequence, `E` embedding size, `H` hidden size.

The names of attributes that hold parameters or persistent buffers are the `state_dict` keys of saved runs. The order
in which they are assigned fixes the seeded initialisation and the optimizer state indices of checkpoints.
"""
