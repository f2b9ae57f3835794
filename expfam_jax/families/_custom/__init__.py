"""Families made from parts: a table of points, an interval, or other families."""
