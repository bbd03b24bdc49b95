"""From a crontab to DAGs, and the scheduler as a system service."""
