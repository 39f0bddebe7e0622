"""Runs the ranking pipeline on past queries, and computes metrics with the evaluators of RecBole."""
