"""The public classes and functions of the model. Start reading at `formulas`."""
