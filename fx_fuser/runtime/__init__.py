"""Calling compiled segments: variants, allocation and launch."""
