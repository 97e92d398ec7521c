"""Published figures, and whether a run was made as they were."""
