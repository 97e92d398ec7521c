"""The training loop, run folders and the command line."""
