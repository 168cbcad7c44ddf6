"""Speed and error of jaxblr against NumPy and the textbook formulas. Run `make bench`."""
