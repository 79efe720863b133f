"""From a nest and its schedule to statements, and from those to CUDA text."""
