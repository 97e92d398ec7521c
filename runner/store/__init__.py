"""What a run folder holds, and whether it is still valid."""
