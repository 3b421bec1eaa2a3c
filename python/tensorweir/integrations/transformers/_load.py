"""Loading a model to run within a budget."""
