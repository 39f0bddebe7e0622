"""The HTTP service: routes, schemas, authorization and request batching."""
