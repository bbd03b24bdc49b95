"""HTTP requests, which time out and are retried by default."""

from __future__ import annotations

import base64
import copy
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Unpack
from urllib.parse import parse_qsl, urlsplit

from tinyflow import AirflowException, BaseOperator, Context, mask_secret
from tinyflow_hooks.base import BaseHook
from tinyflow_hooks.http_options import check_headers, read_headers, read_options, without_options
from tinyflow_plugins.connections.connection import Connection
from tinyflow_plugins.connections.sensitive import mask_sensitive, masked
from tinyflow_plugins.operators.python import determine_kwargs
from tinyflow_plugins.sensors.base import DeferrableSensor, PokeReturnValue
from tinyflow_plugins.sensors.times import TimeDeltaTrigger

if TYPE_CHECKING:
    import requests

    from tinyflow_hooks.options import HttpSensorOptions, RequestOptions
    from tinyflow_plugins.operators.options import OperatorOptions

TIMEOUT = 60.0
RETRIES = 3
_BUSY = (429, 502, 503, 504)
# Any other header may be a credential, whatever its name.
_HARMLESS_HEADER = re.compile(
    r"accept(-.+)?|content-.+|if-.+|cache-control|connection|range|transfer-encoding|user-agent", re.IGNORECASE
)
_SESSION_OPTIONS = ("cert", "max_redirects", "proxies", "stream", "trust_env", "verify")


class HttpError(AirflowException):
    """An answer with a status of 400 or more. Its text starts as Airflow's does, with "404:Not Found"."""

    def __init__(self, response: requests.Response) -> None:
        super().__init__(f"{response.status_code}:{response.reason}")
        self.response = response


def _belongs_to_auth(hook: Callable[..., Any]) -> bool:
    from requests.auth import AuthBase

    return isinstance(getattr(hook, "__self__", None), AuthBase)


def _mask_secrets_of(request: Any) -> None:
    """An error quotes the URL of a request, and a server's answer may quote its headers."""
    if request is None:
        return
    mask_sensitive([request.url, dict(request.headers)])
    for pair in urlsplit(request.url).query.split("&"):
        name, _, encoded = pair.partition("=")
        mask_sensitive([encoded, *(value for _, value in parse_qsl(pair))], name)


def _session(private_headers: Collection[str], retries: int) -> requests.Session:
    import requests
    from urllib3.util import Retry

    class Session(requests.Session):
        def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
            if self.should_strip_auth(response.request.url, prepared_request.url):  # type: ignore[no-untyped-call]
                self.drop_credentials(prepared_request)
            super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]

        def drop_credentials(self, request: Any) -> None:
            """Make a request fit to follow a redirect to another host."""
            for name in list(request.headers):
                if not _HARMLESS_HEADER.fullmatch(name):
                    del request.headers[name]
            for name in private_headers:
                request.headers.pop(name, None)
            # Cookies that servers have set are bound to a domain. Those given with the request are not.
            request.prepare_cookies(self.cookies)
            # Digest authentication and its like would answer the other host's challenge.
            hooks = request.hooks["response"]
            request.hooks = {"response": [hook for hook in hooks if not _belongs_to_auth(hook)]}

    class BoundedRetry(Retry):
        def get_retry_after(self, response: Any) -> float | None:
            return min(super().get_retry_after(response) or 0, TIMEOUT)

    # Once a request is sent, urllib3 repeats it only if its method is idempotent.
    policy = BoundedRetry(retries, other=0, backoff_factor=0.25, status_forcelist=_BUSY, raise_on_status=False)
    session = Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, requests.adapters.HTTPAdapter(max_retries=policy))
    return session


class HttpHook(BaseHook):
    """Requests to the connection's host. With no `http_default` connection, an endpoint is a whole URL."""

    conn_type = "http"
    conn_name_attr = "http_conn_id"
    default_conn_name = "http_default"

    def __init__(self, method: str = "POST", http_conn_id: str = "http_default", auth_type: Any = None) -> None:
        super().__init__()
        self.method = method.upper()
        self.http_conn_id = http_conn_id
        self.auth_type = auth_type
        self.base_url = ""
        self.options: dict[str, Any] = {}

    def get_conn(
        self, headers: Mapping[str, Any] | None = None, extra_options: Mapping[str, Any] | None = None
    ) -> requests.Session:
        """A session with the connection's login and headers. This also sets `base_url` and `options`."""
        connection = self.connection_or_blank(self.http_conn_id)
        extra_options = extra_options or {}
        self.base_url = _base_url(connection)
        self.options = {"timeout": TIMEOUT} | read_options(connection.extra_dejson)
        self.options |= read_options(extra_options) | without_options(extra_options)
        own_headers = read_headers(connection.extra_dejson)
        session = _session(own_headers, self.options.pop("retries", RETRIES))
        session.headers.update(own_headers)
        session.headers.update(headers or {})
        check_headers(session.headers)
        for name in self.options.keys() & _SESSION_OPTIONS:
            setattr(session, name, self.options[name])
        # The others are also given with each request, or requests would let the environment override them.
        self.options.pop("max_redirects", None)
        self.options.pop("trust_env", None)
        if connection.login:
            login = (connection.login, connection.password or "")
            session.auth = self.auth_type(*login) if self.auth_type else login
            mask_secret(base64.b64encode(":".join(login).encode()).decode())
        elif self.auth_type:
            session.auth = self.auth_type()
        return session

    def url_from_endpoint(self, endpoint: str | None) -> str:
        if not self.base_url and "://" not in (endpoint or ""):
            raise AirflowException(
                f"The connection {self.http_conn_id!r} gives no host for {endpoint!r}. Give a whole URL, or run: "
                f"tinyflow connections add {self.http_conn_id} --conn-uri https://HOST"
            )
        if self.base_url and endpoint:
            return f"{self.base_url.rstrip('/')}/{str(endpoint).lstrip('/')}"
        return self.base_url or str(endpoint)

    def run(
        self,
        endpoint: str | None = None,
        data: Any = None,
        headers: Mapping[str, Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
        **request_kwargs: Any,
    ) -> requests.Response:
        """Send one request. `data` is the query of a GET or HEAD, and otherwise the body."""
        import requests

        with self.get_conn(headers, extra_options) as session:
            url = self.url_from_endpoint(endpoint)
            mask_sensitive(url)
            options = self.options | request_kwargs
            check = options.pop("check_response", True)
            if self.method not in ("GET", "HEAD"):
                options.setdefault("data", data)
            elif data:
                url = _with_query(url, data)
            try:
                response = session.request(self.method, url, **options)
            except requests.RequestException as error:
                _mask_secrets_of(error.request)
                raise
        if check:
            self.check_response(response)
        return response

    def check_response(self, response: requests.Response) -> None:
        if not response.ok:
            _mask_secrets_of(response.request)
            self.log.error("The server answered %s: %s", response.status_code, masked(response.text)[:2000])
            raise HttpError(response)

    def probe(self) -> None:
        reader = copy.copy(self)
        reader.method = "GET"
        reader.run(extra_options={"retries": 0, "check_response": True})


def _with_query(url: str, query: Any) -> str:
    import requests

    request = requests.PreparedRequest()
    request.prepare_url(url, query)
    return str(request.url)


def _base_url(connection: Connection) -> str:
    """The URL that a connection's endpoints are under."""
    if not connection.host:
        return ""
    scheme, _, rest = connection.host.rpartition("://")
    host, slash, path = rest.partition("/")
    if host.count(":") > 1 and "[" not in host:  # An IPv6 address.
        host = f"[{host}]"
    if connection.port:
        host = f"{host}:{connection.port}"
    # Airflow reads `schema` as the scheme. In https://host/api it is plainly a path.
    schema = connection.schema or ""
    address = f"{host}{slash}{path}"
    if schema.lower() in ("http", "https"):
        scheme = scheme or schema.lower()
    elif schema:
        address = f"{address}/{schema}"
    if not scheme:
        scheme = "https" if str(connection.conn_type).lower() == "https" else "http"
    return f"{scheme}://{address}"


def _call(function: Callable[..., Any], response: Any, context: Context) -> Any:
    return function(response, **determine_kwargs(function, [response], context))


class _Request(BaseOperator):
    """The arguments that the operator and the sensor share."""

    def __init__(
        self,
        *,
        endpoint: str | None = None,
        http_conn_id: str = "http_default",
        headers: Any = None,
        response_check: Callable[..., Any] | None = None,
        extra_options: Mapping[str, Any] | None = None,
        request_kwargs: Mapping[str, Any] | None = None,
        auth_type: Any = None,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.endpoint = endpoint
        self.http_conn_id = http_conn_id
        self.headers = headers
        self.auth_type = auth_type
        self.response_check = response_check
        self.extra_options = extra_options
        self.request_kwargs = request_kwargs

    def _send(self, method: str, **changes: Any) -> requests.Response:
        arguments: dict[str, Any] = {
            "endpoint": self.endpoint,
            "headers": self.headers,
            "extra_options": self.extra_options,
        }
        hook = HttpHook(method, self.http_conn_id, self.auth_type)
        arguments.update(self.request_kwargs or {})
        arguments.update(changes)
        return hook.run(**arguments)


class HttpOperator(_Request):
    """Sends a request, and returns the text of the answer or what `response_filter` makes of it.

    `pagination_function(response)` gives the arguments that change for the next page, or None after the last. The
    check and the filter then get the list of responses.
    """

    template_fields: Sequence[str] = ("endpoint", "data", "headers", "http_conn_id", "request_kwargs")

    def __init__(
        self,
        *,
        method: str = "POST",
        data: Any = None,
        response_filter: Callable[..., Any] | None = None,
        pagination_function: Callable[..., Any] | None = None,
        log_response: bool = False,
        **kwargs: Unpack[RequestOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.method = method
        self.data = data
        self.log_response = log_response
        self.response_filter = response_filter
        self.pagination_function = pagination_function

    def _fetch_pages(self) -> list[requests.Response]:
        pages = [self._send(self.method, data=self.data)]
        while self.pagination_function:
            changes = self.pagination_function(pages[-1])
            if not changes:
                break
            pages.append(self._send(self.method, **self._page_arguments(changes)))
        return pages

    def _page_arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments for a later page. A dict among the changes is merged into that of the first page."""
        arguments = {"data": self.data, **changes}
        first_page = {"data": self.data, "headers": self.headers, "extra_options": self.extra_options}
        for name, first in first_page.items():
            if isinstance(first, Mapping) and isinstance(changes.get(name), Mapping):
                arguments[name] = {**first, **changes[name]}
        return arguments

    def execute(self, context: Context) -> Any:
        pages = self._fetch_pages()
        response = pages if self.pagination_function else pages[0]
        if self.log_response:
            for page in pages:
                self.log.info("%s", page.text)
        if self.response_check and not _call(self.response_check, response, context):
            raise AirflowException("The response did not pass response_check.")
        if self.response_filter:
            return _call(self.response_filter, response, context)
        if self.pagination_function:
            return [page.text for page in pages]
        return pages[0].text


class HttpSensor(DeferrableSensor, _Request):
    """Waits until a request succeeds and passes `response_check`. A 404, or a server that is not up, means not yet."""

    template_fields: Sequence[str] = ("endpoint", "request_params", "headers", "http_conn_id")

    def __init__(
        self,
        *,
        method: str = "GET",
        request_params: Any = None,
        response_error_codes_allowlist: Collection[str | int] = (404,),
        **kwargs: Unpack[HttpSensorOptions],
    ) -> None:
        super().__init__(**kwargs)  # type: ignore[misc]  # The first base hands the rest to the second.
        self.method = method
        self.request_params = request_params
        self.response_error_codes_allowlist = [int(code) for code in response_error_codes_allowlist]

    def poke(self, context: Context) -> bool | PokeReturnValue:
        from requests import exceptions

        try:
            response = self._send(self.method, data=self.request_params)
        except HttpError as error:
            if error.response.status_code not in self.response_error_codes_allowlist:
                raise
            return False
        except (exceptions.ConnectionError, exceptions.Timeout) as error:
            if isinstance(error, exceptions.SSLError):
                raise
            self.log.info("No answer yet: %s", error)
            return False
        if not self.response_check:
            return True
        verdict: bool | PokeReturnValue = _call(self.response_check, response, context)
        return verdict

    def trigger(self, context: Context) -> TimeDeltaTrigger:
        return TimeDeltaTrigger(timedelta(seconds=self.poke_interval))
