"""The recommendation models. Importing this package loads none of them: the registry imports each on demand."""
