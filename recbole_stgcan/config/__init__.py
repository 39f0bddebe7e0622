"""Settings, request values and the model registry."""
