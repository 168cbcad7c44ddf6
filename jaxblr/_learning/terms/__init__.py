"""The model of terms: one evidence, one search and one quadrature for every learned covariance."""
