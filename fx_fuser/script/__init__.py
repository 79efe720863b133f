"""nvFuser scripts as text: the names of dtypes, the lines of a definition, and any fusion as a reproducer."""
