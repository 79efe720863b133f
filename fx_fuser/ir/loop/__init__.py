"""The loop IR: what one point of an iteration domain computes, and the loops around it."""
