"""Executors that run tries on other machines."""
