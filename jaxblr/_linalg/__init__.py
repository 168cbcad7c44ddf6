"""Factors of stacked rows. Nothing here knows of priors or noise."""
