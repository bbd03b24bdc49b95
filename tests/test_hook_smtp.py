"""Mail, against a real SMTP server."""

import pytest
from servers import certificate, smtp_server

from tinyflow import AirflowException, SmtpHook, send_email


@pytest.fixture
def plain(home):
    with smtp_server() as server:
        home.write("tinyflow.cfg", f"[smtp]\nsmtp_host = 127.0.0.1\nsmtp_port = {server.port}\nsmtp_starttls = False")
        yield server


def test_a_message_with_all_its_parts(plain, home):
    report = home.write("naïve.csv", "a,b\n")
    to = 'a@x.test; "Doe, J" <j@x.test>'
    send_email(to, "Grüße\r\nBcc: e@x.test", "<b>é</b>", [report], cc=["c@x.test"], bcc="b@x.test")
    (message,) = plain.messages
    assert message.recipients == ["a@x.test", "j@x.test", "c@x.test", "b@x.test"]
    assert (message["Subject"], message["Bcc"]) == ("Grüße Bcc: e@x.test", None)
    assert message.get_body().get_content().strip() == "<b>é</b>"
    assert [(part.get_filename(), part.get_content()) for part in message.iter_attachments()] == [
        ("naïve.csv", "a,b\n")
    ]


def test_what_is_not_sent(plain):
    send_email("a@x.test", "s", "b", dryrun=True)
    with pytest.raises(AirflowException, match="line break"):
        send_email("a@x.test\nBcc: e@x.test", "s", "b")
    with pytest.raises(AirflowException, match="no recipient"):
        send_email("", "s", "b")
    assert plain.messages == []


def test_no_server_is_assumed(home):
    with pytest.raises(AirflowException, match="smtp_host"):
        SmtpHook().server()


def test_a_server_without_encryption_gets_no_password(home, monkeypatch):
    with smtp_server(auth_require_tls=False) as server:
        monkeypatch.setenv("TINYFLOW_CONN_SMTP_DEFAULT", f"smtp://me:hunter2@127.0.0.1:{server.port}")
        with pytest.raises(AirflowException, match="disable_tls"):
            send_email("a@x.test", "s", "b")
    assert server.logins == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("option", "query"), [("tls_context", ""), ("ssl_context", "?disable_ssl=false")])
def test_certificates_are_verified(home, monkeypatch, option, query):
    context, trusted = certificate(home.path)
    with smtp_server(auth_require_tls=False, **{option: context}) as server:
        monkeypatch.setenv("AIRFLOW_CONN_MAIL", f"smtp://me%40x.test:hunter2@127.0.0.1:{server.port}{query}")
        with pytest.raises(AirflowException, match="SSL_CERT_FILE"):
            send_email("a@x.test", "s", "b", conn_id="mail")
        assert server.logins == []
        monkeypatch.setenv("SSL_CERT_FILE", trusted)
        send_email("a@x.test", "s", "b", conn_id="mail")
    assert (server.logins, server.messages[0]["From"]) == ([("me@x.test", "hunter2")], "me@x.test")


def test_the_operator_and_mail_on_retry_and_failure(plain, home):
    home.env["AIRFLOW_VAR_API_TOKEN"] = "can<ary>-4417"
    home.write("dags/body.html", "<p>{{ ds }}</p>")
    home.write(
        "dags/mail.py",
        """
        import os
        from datetime import datetime
        from tinyflow import DAG, EmailOperator, Variable, task

        defaults = {"email": "ops@x.test", "retry_delay": 0}
        with DAG("mail", schedule="@once", start_date=datetime(2024, 1, 1), default_args=defaults):
            EmailOperator(task_id="send", to="a@x.test", subject="Day {{ ds }}", html_content="body.html")

            @task(retries=1)
            def fails():
                raise ValueError("<script> " + Variable.get("api_token"))

            fails()
            task(lambda: os._exit(3), task_id="dies")()
            task(lambda n: 1 / n, task_id="mapped").expand(n=[0, 1])
            task(lambda: 1 / 0, task_id="quiet", email_on_failure=False)()
        """,
    )
    home.cli("scheduler", "--until-idle")
    bodies = {message["Subject"].partition(" (")[0]: message.get_content() for message in plain.messages}
    assert sorted(bodies) == [
        "Day 2024-01-01",
        "mail.dies failed",
        "mail.fails failed",
        "mail.fails failed, and will be tried again",
        "mail.mapped failed",
    ]
    assert bodies["Day 2024-01-01"].strip() == "<p>2024-01-01</p>"
    assert "ValueError: &lt;script&gt; ***" in bodies["mail.fails failed"]


def test_mail_templates(plain, home):
    from tinyflow import DAG, task

    home.write("subject.txt", "{{ ti.task_id }} & {{ try_number }}")
    home.write("body.txt", "{{ exception }}|{{ exception_html }}")
    with (home.path / "tinyflow.cfg").open("a") as file:
        file.write("\n[email]\nsubject_template = subject.txt\nhtml_content_template = body.txt")
    with DAG("templated") as dag:
        task(lambda: int("<i>"), task_id="bad", email="ops@x.test")()
    dag.run(check=False)
    (message,) = plain.messages
    assert message["Subject"] == "bad & 1"
    assert "<br>" in message.get_content()
    assert "<i>" not in message.get_content()
