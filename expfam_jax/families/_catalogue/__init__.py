"""One file for each family, and a few for what related families share."""
