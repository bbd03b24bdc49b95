"""Airflow's names for plugins, secret backends and the bundled connection hooks."""

from __future__ import annotations

from tinyflow_plugins.airflow_names.table import serve

serve(
    "utils.email",
    "send_email send_email_smtp send_mime_email build_mime_message get_email_address_list",
    "tinyflow_hooks.smtp:",
)
serve("operators.email operators.email_operator", "EmailOperator")
