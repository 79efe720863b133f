"""Passes over the graph that runs, which make it cheap for the host."""
