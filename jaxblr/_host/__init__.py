"""Functions for data that is not yet on a device. They cannot be traced."""
