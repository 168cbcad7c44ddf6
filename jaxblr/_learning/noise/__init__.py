"""Noise that is not independent, Gaussian and equal. Each model whitens or reweights the rows."""
