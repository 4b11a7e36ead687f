"""What can be learnt about a model by looking at it."""
