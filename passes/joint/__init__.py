"""Passes that come before a graph is split into a forward and a backward, and their steps in later phases."""
