"""The public functions. Each implements one command, and validates its arguments before it imports torch."""
