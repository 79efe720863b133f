"""Passes over the joint graph, before it is split into a forward and a backward."""
