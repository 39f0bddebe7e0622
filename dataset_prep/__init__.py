"""Conversion of raw visit logs to RecBole atomic files. This package imports neither torch nor RecBole."""
