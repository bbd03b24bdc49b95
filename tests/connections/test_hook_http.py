"""HTTP, against a real server."""

import base64
import json

import pytest
import requests
from servers import certificate, free_port, http_server

from tinyflow import DAG, AirflowException, HttpHook, task


@pytest.fixture
def server(home, monkeypatch):
    with http_server() as server:
        uri = f"http://me:hunter2@127.0.0.1:{server.port}/api?X-Api-Key=k-12345&timeout=30"
        home.env["TINYFLOW_CONN_API"] = uri
        monkeypatch.setenv("TINYFLOW_CONN_API", uri)
        yield server


def test_the_connection_gives_the_host_login_and_headers(server):
    seen = HttpHook("GET", "api").run("/items", {"q": "a b"}).json()
    assert (seen["path"], seen["X-Api-Key"]) == ("/api/items?q=a+b", "k-12345")
    assert seen["Authorization"] == "Basic bWU6aHVudGVyMg=="
    assert "timeout" not in seen


def test_a_whole_url_needs_no_connection(server):
    assert HttpHook().run(server.url, json={"a": 1}).json()["body"] == '{"a": 1}'
    with pytest.raises(AirflowException, match="connections add http_default"):
        HttpHook().run("items")


def test_a_busy_server_is_asked_again_but_a_post_is_not_repeated(server):
    server.answers += [(503, {}, "")]
    assert HttpHook("GET", "api").run().ok
    server.answers += [(503, {}, "")]
    with pytest.raises(AirflowException, match="503:Service Unavailable"):
        HttpHook("POST", "api").run()
    assert [request["method"] for request in server.requests] == ["GET", "GET", "POST"]


def test_a_silent_server_times_out(server):
    with pytest.raises(requests.RequestException, match="timed out"):
        HttpHook().run(f"{server.url}/hang", extra_options={"timeout": 0.05})


def test_credentials_do_not_follow_a_redirect_elsewhere(server):
    with http_server() as other:
        server.answers += [(302, {"Location": other.url}, "")]
        assert not HttpHook("GET", "api").run().json().keys() & {"Authorization", "X-Api-Key"}


@pytest.fixture
def connect(server, monkeypatch):
    def connect(**extra):
        monkeypatch.setenv("TINYFLOW_CONN_API", json.dumps({"conn_type": "http", "host": server.url, "extra": extra}))
        return HttpHook("GET", "api")

    return connect


@pytest.mark.parametrize("key", ["proxy", "proxies", "Proxy", "PROXIES"])
@pytest.mark.parametrize("form", ["url", "no scheme", "mapping", "json"])
def test_a_proxy_is_used_and_is_no_header(server, connect, key, form):
    with http_server() as proxy:
        place = f"me:pr%40xy-pw@127.0.0.1:{proxy.port}"
        mapping = {"http": f"http://{place}"}
        values = {"url": f"http://{place}", "no scheme": place, "mapping": mapping, "json": json.dumps(mapping)}
        hook = connect(**{key: values[form]})
        seen = hook.run("items").json()
        with hook.get_conn() as session:
            session.get(server.url)
    assert (len(proxy.requests), server.requests) == (2, [])
    assert seen["path"] == f"{server.url}/items"
    assert seen["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:pr@xy-pw").decode()
    assert "xy-pw" not in json.dumps(seen)


@pytest.mark.parametrize("spell", [str.lower, str.upper, lambda name: name.title().replace("_", "-")])
def test_no_option_is_sent_as_a_header(connect, spell):
    options = {"verify": "no", "verify_ssl": False, "timeout": [5, 30], "trust_env": "false", "stream": "0"}
    options |= {"allow_redirects": True, "max_redirects": "2", "check_response": "true", "retries": 1}
    options |= {"cert": None, "proxy": "", "srv_lookup": "false"}
    bare = connect().run().json()
    assert connect(**{spell(name): value for name, value in options.items()}).run().json() == bare


@pytest.mark.parametrize(
    "extra",
    [
        {"proxy": "http://me:can/ary@127.0.0.1:1"},
        {"proxy": "http://me:12#ary@127.0.0.1:1"},
        {"proxies": '{"http": "http://me:canary@127.0.0.1:1"'},
        {"https_proxy": "http://me:canary@127.0.0.1:1"},
        {"proxy_password": "canary"},
        {"auth": ["me", "canary"]},
        {"X-Key": "canary\n"},
        {"check_response": "ture"},
        {"timeout": "soon"},
        {"srv_lookup": True},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_an_unusable_extra_is_named_but_not_shown_or_sent(server, connect, extra):
    with pytest.raises(AirflowException, match=next(iter(extra))) as caught:
        connect(**extra).run()
    assert "ary" not in str(caught.value)
    assert server.requests == []


def test_no_kind_of_credential_follows_a_redirect_elsewhere(server):
    def sign(request):
        request.headers["X-Signature"] = "canary"
        return request

    headers = {"X-Subscription": "canary", "Accept": "text/csv"}
    arguments = {"headers": headers, "cookies": {"session": "canary"}, "auth": sign}
    server.answers += [(302, {"Location": "/moved"}, "")]
    at_home = HttpHook("GET", "api").run(**arguments)
    assert at_home.text.count("canary") == 3
    with http_server() as other:
        server.answers += [(302, {"Location": other.url}, "")]
        other.answers += [(302, {"Location": "/next", "Set-Cookie": "own=1"}, "")]
        seen = HttpHook("GET", "api").run(**arguments).json()
    assert "canary" not in json.dumps(other.requests)
    assert (seen["Accept"], seen["Cookie"]) == ("text/csv", "own=1")


def test_another_host_gets_no_answer_to_its_challenge(server):
    with http_server() as other:
        server.answers += [(302, {"Location": other.url}, "")]
        other.answers += [(401, {"WWW-Authenticate": 'Digest realm="r", nonce="n"'}, "")]
        with pytest.raises(AirflowException, match="401"):
            HttpHook("GET", "api", auth_type=requests.auth.HTTPDigestAuth).run()
    assert len(other.requests) == 1


def test_a_failed_request_leaves_no_secret_in_the_log(server):
    key = "can" + "ary/+1"
    with DAG("leaky") as dag:

        @task
        def unreachable():
            HttpHook("GET").run(f"http://127.0.0.1:{free_port()}", {"api_key": key}, extra_options={"retries": 1})

        @task
        def quoted():
            server.answers.append((403, {}, f"Bad token {key}2"))
            HttpHook("GET").run(server.url, headers={"X-Token": f"{key}2"})

        unreachable()
        quoted()
    run = dag.run(check=False)
    assert "api_key=***" in run.log("unreachable")
    assert "Bad token ***" in run.log("quoted")
    assert "canary" not in run.log("unreachable") + run.log("quoted")


def test_a_query_from_both_data_and_params(server):
    assert HttpHook("GET", "api").run("x?a=1", {"b": 2}, params={"c": 3}).json()["path"] == "/api/x?a=1&b=2&c=3"


def test_a_scheme_in_capitals_still_means_tls(home, monkeypatch):
    monkeypatch.setenv("TINYFLOW_CONN_API", json.dumps({"conn_type": "http", "host": "x.test", "schema": "HTTPS"}))
    hook = HttpHook("GET", "api")
    hook.get_conn().close()
    assert hook.base_url == "https://x.test"


def test_a_refused_login_fails_the_test_of_a_connection(server, connect):
    server.answers += [(401, {}, "")]
    assert connect(check_response=False).test_connection() == (False, "401:Unauthorized")


def test_certificates_are_verified(home, monkeypatch):
    context, trusted = certificate(home.path)
    with http_server(context) as server:
        monkeypatch.setenv("TINYFLOW_CONN_API", server.url)
        with pytest.raises(requests.exceptions.SSLError):
            HttpHook("GET", "api").run()
        monkeypatch.setenv("TINYFLOW_CONN_API", f"{server.url}?verify=")
        with pytest.raises(requests.exceptions.SSLError):
            HttpHook("GET", "api").run()
        monkeypatch.setenv("TINYFLOW_CONN_API", f"{server.url}?verify_ssl={trusted}")
        assert HttpHook("GET", "api").run().ok
        monkeypatch.setenv("TINYFLOW_CONN_API", f"{server.url}?verify={trusted}")
        assert HttpHook("GET", "api").run().ok


def test_the_operator_and_sensor_in_a_scheduled_dag(server, home):
    server.answers += [(404, {}, ""), (200, {}, "busy"), (200, {}, "ready")]
    home.write(
        "dags/web.py",
        """
        from datetime import datetime
        from tinyflow import DAG, HttpOperator, HttpSensor

        with DAG("web", schedule="@once", start_date=datetime(2024, 1, 1), default_args={"http_conn_id": "api"}):
            HttpSensor(
                task_id="wait", endpoint="{{ ds }}", poke_interval=0.01, deferrable=True,
                response_check=lambda response: response.text == "ready",
            ) >> HttpOperator(
                task_id="pages", method="GET", endpoint="rows", data={"day": "{{ ds }}"},
                pagination_function=lambda response: None if "page" in response.url else {"data": {"page": 2}},
                response_filter=lambda responses, ds: [one.json()["path"] for one in responses] + [ds],
            )
        """,
    )
    home.cli("scheduler", "--until-idle")
    (run,) = home.engine().runs("web")
    assert [request["path"] for request in server.requests[:3]] == ["/api/2024-01-01"] * 3
    assert run.result("pages") == ["/api/rows?day=2024-01-01", "/api/rows?day=2024-01-01&page=2", "2024-01-01"]
