"""Tables whose noise is autocorrelated, unequal or heavy-tailed.

Given the noise's parameters, the whitened rows have the model of `mixed/`, with or without terms.
So the posterior is a mixture of a few such models.
"""
