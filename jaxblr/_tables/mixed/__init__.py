"""Formulas with bars or smooths: their rows, their fit and their answers."""
