"""The Ray actors and tasks, which are thin wrappers, and their deployment."""
