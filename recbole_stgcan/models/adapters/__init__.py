"""The adapter that runs RecBole-style models on the queries of this package."""
