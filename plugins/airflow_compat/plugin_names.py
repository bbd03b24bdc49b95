"""Airflow's names for plugins, secret backends and the bundled connection hooks."""

from __future__ import annotations

from tinyflow_plugins.airflow_compat.table import serve, standard

serve(
    "utils.email",
    "send_email send_email_smtp send_mime_email build_mime_message get_email_address_list",
    "tinyflow_hooks.smtp:",
)
serve("operators.email operators.email_operator", "EmailOperator")
standard("hooks.filesystem contrib.hooks.fs_hook", "FSHook")
standard("hooks.subprocess", "SubprocessHook")
standard("hooks.subprocess", "SubprocessResult=Finished", ".operators.shell:")
serve("io.path sdk sdk.io sdk.io.path", "ObjectStoragePath")

serve("plugins_manager sdk.plugins_manager", "AirflowPlugin")
serve("listeners", "hookimpl=listener_hookimpl", ".loader.airflow_plugin:")
serve("secrets secrets.base_secrets sdk.bases.secrets_backend", "BaseSecretsBackend")
serve("secrets.local_filesystem", "LocalFilesystemBackend", ".connections.backends:")
