"""Venues, interactions, datasets, evaluation protocols and history sequences. This package does not import torch."""
