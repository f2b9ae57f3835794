"""Divergences between members of one family, all of which follow from A."""
