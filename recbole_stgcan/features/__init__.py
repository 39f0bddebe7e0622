"""Numba kernels that compute the candidate and query features of CountNet and STGCANPlus."""
