"""The support vector classifier."""
