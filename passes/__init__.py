"""Passes over FX graphs: decompose, partition, convert and replace."""
