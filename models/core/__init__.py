"""What a learner subclasses, and all that the training loop knows of learners."""
