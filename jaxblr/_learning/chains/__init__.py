"""The integral over many scales that interact, by Markov chains: for ARD, and for blocks."""
