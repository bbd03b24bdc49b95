"""Mail, against a real SMTP server."""

import random
import re

import pytest
from servers import certificate, smtp_server

from tinyflow import DAG, AirflowException, SmtpHook, cron_dag, send_email, task
from tinyflow_hooks.addresses import read_addresses
from tinyflow_plugins.alerts import delivery, outbox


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


@pytest.mark.parametrize(
    ("text", "name", "addresses"),
    [
        ("c@x.test <c@x.test>", "c@x.test", ["c@x.test"]),
        ('"Doe; J, \\"Jo\\"" <c@x.test>', 'Doe; J, "Jo"', ["c@x.test"]),
        ("Zoë O'Neil [ops] <o'neil+a@x.test>", "Zoë O'Neil [ops]", ["o'neil+a@x.test"]),
        ("c@x.test (Doe, J)", "", ["c@x.test"]),
        ("<c@x.test>,, ", "", ["c@x.test"]),
        ("c@x.test d@x.test", "", ["c@x.test", "d@x.test"]),
        ("Team: c@x.test,\n d@x.test;", "", ["c@x.test", "d@x.test"]),
        ("root", "", ["root"]),
    ],
)
def test_odd_addresses_reach_their_owners_and_cost_no_others(plain, text, name, addresses):
    listed = f"a@x.test, {text}, z@x.test"
    send_email(listed, "s", "b")
    send_email(None, "s", "b", cc=listed)
    send_email(None, "s", "b", bcc=["a@x.test", text, "z@x.test"])
    assert [message.recipients for message in plain.messages] == [["a@x.test", *addresses, "z@x.test"]] * 3
    shown = plain.messages[1]["Cc"].addresses
    assert [one.addr_spec for one in shown] == ["a@x.test", *addresses, "z@x.test"]
    assert shown[1].display_name == name


@pytest.mark.parametrize("field", ["to", "cc", "bcc", "from_email"])
@pytest.mark.parametrize(
    "text",
    ["c@", "c@@x.test", "Jo Doe", "Jo <c@x.test", '"Jo <c@x.test>', "c@x.test Di <d@x.test>", "Jo <>", "(c@x.test)"],
)
def test_an_unreadable_address_is_named_and_nothing_is_sent(plain, field, text):
    with pytest.raises(AirflowException, match=re.escape(repr(text))):
        send_email(subject="s", html_content="b", **{"to": "a@x.test", field: f"b@x.test, {text}"})
    assert plain.messages == []


def test_no_address_vanishes_among_random_text():
    draw = random.Random(14)
    pieces = [" ", ",", ";", "<", ">", '"', "(", "[", ":", "\\", "@", "Jo", "\n", "é"]
    for _ in range(5000):
        before, after = ("".join(draw.choices(pieces, k=draw.randrange(4))) for _ in range(2))
        found = read_addresses(f"{before}c@x.test{after}")
        assert "c@x.test" in "".join([*map(str, found.mailboxes), *found.unreadable]), (before, after)


def test_an_odd_sender(plain):
    send_email("a@x.test", "s", "b", from_email="c@x.test <c@x.test>")
    assert (plain.messages[0].sender, plain.messages[0]["From"]) == ("c@x.test", '"c@x.test" <c@x.test>')
    with pytest.raises(AirflowException, match="not one address"):
        send_email("a@x.test", "s", "b", from_email="Acme, Inc <c@x.test>")


def test_an_address_outside_ascii(plain, monkeypatch):
    send_email("zoë@x.test", "s", "b")
    assert plain.messages[0].recipients == ["zoë@x.test"]
    with smtp_server(enable_SMTPUTF8=False) as old:
        monkeypatch.setenv("TINYFLOW_CONN_OLD", f"smtp://127.0.0.1:{old.port}?disable_tls=true")
        with pytest.raises(AirflowException, match="spelling of zoë"):
            send_email("zoë@x.test", "s", "b", conn_id="old")


def test_a_refused_recipient_is_an_error(plain):
    plain.unknown.add("gone@x.test")
    with pytest.raises(AirflowException, match=r"gone@x.test \(550 No such user\). The other recipients got"):
        send_email("a@x.test", "s", "b", bcc="gone@x.test")
    with pytest.raises(AirflowException, match=r"gone@x.test .* Nobody got"):
        send_email("gone@x.test", "s", "b")
    assert [message.recipients for message in plain.messages] == [["a@x.test"]]


def test_a_recipient_who_is_only_in_a_header_is_pointed_out(plain, caplog):
    send_email("a@x.test", "s", "b", custom_headers={"cc": "a@x.test, c@x.test"})
    assert "c@x.test is only in custom_headers" in caplog.text


def test_failure_mail_reaches_the_good_addresses_and_names_the_bad(plain):
    plain.unknown.add("gone@x.test")
    with DAG("failing") as dag:
        task(lambda: 1 / 0, task_id="bad", email=["Jo Doe", "c@x.test <c@x.test>", "gone@x.test"])()
    log = dag.run(check=False).log("bad")
    assert [message.recipients for message in plain.messages] == [["c@x.test"]]
    assert "Cannot read 'Jo Doe'" in log
    assert "refused gone@x.test" in log


def test_an_alert_waits_only_for_those_whom_it_missed(plain, home, clock):
    plain.unknown.add("gone@x.test")
    with (home.path / "tinyflow.cfg").open("a") as file:
        file.write("\n[alerts]\nemail = c@x.test <c@x.test>, gone@x.test, Jo Doe")
    engine = home.engine(clock=clock)
    for subject in ("first", "second"):
        outbox.post(engine, "failure", "dag", "run", subject, "")
    delivery.deliver(engine)
    assert [message.recipients for message in plain.messages] == [["c@x.test"]] * 2
    assert ["gone@x.test" in letter.error for letter in outbox.unsent(engine)] == [True, True]

    plain.unknown.clear()
    for _ in range(2):
        clock.advance(minutes=5)
        delivery.deliver(engine)
    assert [message.recipients for message in plain.messages[2:]] == [["gone@x.test"]] * 2
    assert ["Cannot read 'Jo Doe'" in letter.error for letter in outbox.unsent(engine)] == [True, True]


ODD_MAILTO = 'c@x.test <c@x.test>; "Doe, J" <j@x.test>, Jo Doe'


def test_mailto_through_a_mail_server(plain, home):
    engine = home.engine()
    engine.run(cron_dag("job", "@daily", "echo hello", env={"MAILTO": ODD_MAILTO}))
    delivery.deliver(engine, wait=True)
    assert [message.recipients for message in plain.messages] == [["c@x.test", "j@x.test"]]
    assert "Cannot read 'Jo Doe'" in outbox.unsent(engine)[0].error


def test_mailto_through_sendmail(home):
    home.write("tinyflow.cfg", f"[cron]\nsendmail = {home.path}/sendmail\n")
    home.write("sendmail", f"#!/bin/sh\ncat > {home.path}/mail\n").chmod(0o755)
    engine = home.engine()
    run = engine.run(cron_dag("job", "@daily", "echo hello", env={"MAILTO": f"{ODD_MAILTO}, zoë@x.test"}))
    assert "To: c@x.test, j@x.test, zoë@x.test\n" in (home.path / "mail").read_text()
    assert "Cannot read 'Jo Doe'" in run.log("command")
    assert len(outbox.unsent(engine)) == 1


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
