"""Torch modules and functions that the models share.

Tensor shapes use these axes:
    B: sequences in a batch.
    M: steps of a sequence, padded on the right.
    Q: query steps. These are all M steps in training, and the last step alone otherwise.
    D: distinct venues of a sequence.
    K: neighbors.
    C: candidate venues.
    E: embedding dimensions.
"""
