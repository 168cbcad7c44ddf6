"""Input checks, statuses, pytrees and printing."""
