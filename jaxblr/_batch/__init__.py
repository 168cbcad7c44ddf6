"""Batches and streams that are sent from the host a chunk at a time."""
