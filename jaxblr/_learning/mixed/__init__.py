"""The model of terms for any number of crossed or nested terms, in NumPy on the host.

`terms/model.py` defines the evidence, and a test holds this to it. Here the matrices are sparse
and have the shapes of one table, so nothing is compiled.
"""
