"""Mails what a job printed, as MAILTO asks."""

from __future__ import annotations

import shutil
import socket
import subprocess
from collections.abc import Mapping
from email.message import EmailMessage

from tinyflow import current_link, mask_text
from tinyflow_plugins.alerts.outbox import send_alert

_PATIENCE = 60


def mail_output(command: str, output: str, env: Mapping[str, str]) -> None:
    """Use the machine's sendmail as cron does, unless `[smtp]` names a server. A failure never fails the job."""
    link, to = current_link(), env.get("MAILTO", env["LOGNAME"])
    if not to.strip():
        return
    subject = f"Cron <{env['LOGNAME']}@{socket.gethostname()}> {' '.join(command.split())}"
    sendmail = shutil.which(link.settings.get("cron", "sendmail", "/usr/sbin/sendmail"))
    if sendmail and not ("MAILTO" in env and link.settings.get("smtp", "smtp_host")):
        known = [*link.secrets, *link.settings.gather("tinyflow_secrets", settings=link.settings)]
        secrets = {secret.encode(errors="replace") for secret in known if secret}
        try:
            return _pipe(sendmail, to, env.get("MAILFROM"), mask_text(subject, secrets), mask_text(output, secrets))
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            print(f"The output could not be mailed with sendmail: {error}")
    if "MAILTO" in env:  # Otherwise nobody has asked for mail, and the log has the output.
        send_alert(subject, output, to=to)


def _pipe(sendmail: str, to: str, sender: str | None, subject: str, body: str) -> None:
    message = EmailMessage()
    message.set_content(body)
    for name, value in {"To": to, "From": sender, "Subject": subject, "Auto-Submitted": "auto-generated"}.items():
        if value:
            message[name] = value
    # The recipients are read from the message, so that none can pass for an option.
    subprocess.run([sendmail, "-i", "-t"], input=message.as_bytes(), timeout=_PATIENCE, check=True)
