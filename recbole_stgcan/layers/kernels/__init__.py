"""Numba kernels that compute STGCAN and its gradients on a CPU, in float32. This package imports no torch.

The torch modules define the model, and the tests compare the kernels with them. A kernel processes one sequence at a
time, so that intermediate results stay in the CPU's cache. Its inner loops run over contiguous memory without branches,
so that LLVM vectorizes them.
"""
