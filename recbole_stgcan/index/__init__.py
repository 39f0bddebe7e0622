"""Point-in-time indexes over the interaction log and the venue table."""
