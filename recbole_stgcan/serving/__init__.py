"""Serving: recommendations from a finished run or the pretrained CountNet, on data that accepts new visits."""
