"""From a schedule to statements to CUDA text."""
