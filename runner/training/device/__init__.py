"""Setting up the hardware, and making a step fast on it."""
