"""Formulas, designs, the model of a table, and its answers."""
