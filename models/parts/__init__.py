"""What methods are built from. The training loop imports none of it."""
