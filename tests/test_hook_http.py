"""HTTP, against a real server."""

import pytest
import requests
from servers import certificate, http_server

from tinyflow import AirflowException, HttpHook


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


def test_certificates_are_verified(home, monkeypatch):
    context, trusted = certificate(home.path)
    with http_server(context) as server:
        monkeypatch.setenv("TINYFLOW_CONN_API", server.url)
        with pytest.raises(requests.exceptions.SSLError):
            HttpHook("GET", "api").run()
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
