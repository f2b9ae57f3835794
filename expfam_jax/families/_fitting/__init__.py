"""Maximum likelihood: summaries of data, and the map from mean to natural parameters."""
