"""Families over spaces too large to list, whose A is a recursion or a blocked sum."""
