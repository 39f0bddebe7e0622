"""Discovery: the probability of a first visit to each venue within a number of days. Inference needs no torch."""
