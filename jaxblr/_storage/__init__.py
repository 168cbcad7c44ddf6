"""Files, pickles and checkpoints."""
