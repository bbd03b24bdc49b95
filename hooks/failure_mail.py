"""`email_on_failure` and `email_on_retry`."""

from __future__ import annotations

from html import escape
from pathlib import Path

from tinyflow import Context, current_settings, format_error
from tinyflow_plugins.connections.sensitive import masked


def mail_outcome(context: Context, kind: str) -> None:
    """Tell the task's `email` addresses that a try has failed. `kind` is "failure" or "retry"."""
    from tinyflow_hooks.smtp import send_notice

    task, ti, error = context["task"], context["ti"], context.get("exception")
    problem = masked(format_error(error) if isinstance(error, BaseException) else str(error or ""))
    verdict = "failed" if kind == "failure" else "failed, and will be tried again"
    facts = {"DAG": ti.dag_id, "Task": ti.task_id, "Run": ti.run_id, "Try": f"{ti.try_number} of {ti.max_tries + 1}"}
    facts |= {"Map index": ti.map_index} if ti.map_index >= 0 else {}
    lines = "".join(f"{name}: {escape(str(value))}<br>" for name, value in facts.items())
    texts = {
        "subject_template": f"{ti.dag_id}.{ti.task_id} {verdict} ({ti.run_id})",
        "html_content_template": f'{lines}<pre>{escape(problem)}</pre><a href="{escape(ti.log_url)}">The log</a>',
    }
    settings, values = current_settings(), context.copy()
    values.update(
        exception_html=escape(problem).replace("\n", "<br>"), try_number=ti.try_number, max_tries=ti.max_tries
    )
    for key in texts:
        if path := settings.get("email", key):
            template = Path(settings.home, path).read_text("utf-8-sig")
            environment = task.get_template_env().overlay(autoescape=key != "subject_template")
            safe = {"exception_html": environment.filters["safe"](values["exception_html"])}
            texts[key] = str(environment.from_string(template).render({**values, **safe}))
    send_notice(task.email, masked(texts["subject_template"]), masked(texts["html_content_template"]))
