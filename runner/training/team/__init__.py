"""Cutting batches into shares, and keeping several processes together."""
