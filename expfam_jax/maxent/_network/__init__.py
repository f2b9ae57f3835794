"""Random graphs with given expected degrees or strengths."""
