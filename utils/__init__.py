"""Named parts that know nothing of learners: config files, data, metrics."""
