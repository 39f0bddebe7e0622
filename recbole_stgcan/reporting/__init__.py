"""Statistics, result tables and the HTML report."""
