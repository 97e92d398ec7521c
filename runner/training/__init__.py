"""Training: the plan, the loop and the step."""
