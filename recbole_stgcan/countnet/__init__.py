"""CountNet inference in NumPy. `models/countnet.py` trains the same network in torch."""
