"""Numba kernels that generate the candidates of CountNet and STGCANPlus."""
