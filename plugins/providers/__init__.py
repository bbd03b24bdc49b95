"""Airflow's provider packages, hosted on our import names."""
