"""The leakage and conformance checks that every model must pass."""
