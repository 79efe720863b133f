"""Passes over FX graphs, in a folder for each phase. `pipeline.py` lists them in the order in which they run."""
