"""Fixtures for testing DAGs with pytest."""
