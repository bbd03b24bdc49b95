"""Retention, backups and the scheduler's health."""
