"""Hyperparameter tuning: search spaces, the trial store, and Ray Tune with Optuna."""
