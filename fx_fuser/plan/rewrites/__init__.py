"""Rewrites of one part that keep its results and save work."""
