"""Linear algebra in float64, and the machinery that runs it. Nothing here knows the public API."""
