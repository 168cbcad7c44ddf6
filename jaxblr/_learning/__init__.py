"""Maximising the evidence. Everything here runs in float64, inside a kernel."""
