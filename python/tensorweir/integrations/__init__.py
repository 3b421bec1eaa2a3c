"""Tensorweir inside other frameworks. Each module imports its host."""
