"""Cutting batches into micro-batches, and keeping several processes together."""
