"""What families and members are built from: a definition, batch axes and checked arguments."""
