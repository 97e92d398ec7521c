"""Telling edits that can change a result from those that cannot."""
