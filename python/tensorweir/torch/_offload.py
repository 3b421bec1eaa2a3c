"""Running a model within a budget for its weights."""
