"""The ranking pipeline, which serves requests and runs evaluation."""
