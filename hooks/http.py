"""HTTP requests, which time out and are retried by default."""

from __future__ import annotations

import base64
import copy
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from tinyflow import AirflowException, BaseOperator, Context, mask_secret
from tinyflow_hooks.base import BaseHook
from tinyflow_hooks.http_options import check_headers, read_headers, read_options, without_options
from tinyflow_plugins.connections.sensitive import mask_sensitive, masked
from tinyflow_plugins.operators.python import determine_kwargs
from tinyflow_plugins.sensors.base import DeferrableSensor, PokeReturnValue
from tinyflow_plugins.sensors.times import TimeDeltaTrigger

if TYPE_CHECKING:
    import requests

TIMEOUT, RETRIES = 60.0, 3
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

    class Patience(Retry):
        def get_retry_after(self, response: Any) -> float | None:
            return min(super().get_retry_after(response) or 0, TIMEOUT)

    # Once a request is sent, urllib3 repeats it only if its method is idempotent.
    policy = Patience(retries, other=0, backoff_factor=0.25, status_forcelist=_BUSY, raise_on_status=False)
    session = Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, requests.adapters.HTTPAdapter(max_retries=policy))
    return session


class HttpHook(BaseHook):
    """Requests to the connection's host. With no `http_default` connection, an endpoint is a whole URL."""

    conn_type, conn_name_attr, default_conn_name = "http", "http_conn_id", "http_default"

    def __init__(self, method: str = "POST", http_conn_id: str = "http_default", auth_type: Any = None) -> None:
        super().__init__()
        self.method, self.http_conn_id, self.auth_type = method.upper(), http_conn_id, auth_type
        self.base_url = ""
        self.options: dict[str, Any] = {}

    def get_conn(
        self, headers: Mapping[str, Any] | None = None, extra_options: Mapping[str, Any] | None = None
    ) -> requests.Session:
        """A session with the connection's login and headers. This also sets `base_url` and `options`."""
        given = self.connection_or_blank(self.http_conn_id)
        extra_options = extra_options or {}
        self.base_url = _base_url(given)
        self.options = {"timeout": TIMEOUT} | read_options(given.extra_dejson)
        self.options |= read_options(extra_options) | without_options(extra_options)
        own_headers = read_headers(given.extra_dejson)
        session = _session(own_headers, self.options.pop("retries", RETRIES))
        session.headers.update(own_headers)
        session.headers.update(headers or {})
        check_headers(session.headers)
        for name in self.options.keys() & _SESSION_OPTIONS:
            setattr(session, name, self.options[name])
        # The others are also given with each request, or requests would let the environment override them.
        self.options.pop("max_redirects", None)
        self.options.pop("trust_env", None)
        if given.login:
            login = (given.login, given.password or "")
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
        both = self.base_url and endpoint
        return f"{self.base_url.rstrip('/')}/{str(endpoint).lstrip('/')}" if both else self.base_url or str(endpoint)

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


def _base_url(given: Any) -> str:
    """Airflow reads `schema` as the scheme. In https://host/api it is plainly a path."""
    if not given.host:
        return ""
    is_scheme = (given.schema or "").lower() in ("http", "https")
    scheme, _, rest = given.host.rpartition("://")
    scheme = scheme or (
        given.schema.lower() if is_scheme else "https" if str(given.conn_type).lower() == "https" else "http"
    )
    host, slash, path = rest.partition("/")
    place = (f"[{host}]" if host.count(":") > 1 and "[" not in host else host) + f":{given.port}" * bool(given.port)
    return f"{scheme}://{place}{slash}{path}" + (f"/{given.schema}" if given.schema and not is_scheme else "")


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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.endpoint, self.http_conn_id, self.headers, self.auth_type = endpoint, http_conn_id, headers, auth_type
        self.response_check, self.extra_options, self.request_kwargs = response_check, extra_options, request_kwargs

    def _send(self, method: str, **changes: Any) -> requests.Response:
        arguments = {"endpoint": self.endpoint, "headers": self.headers, "extra_options": self.extra_options}
        hook = HttpHook(method, self.http_conn_id, self.auth_type)
        return hook.run(**{**arguments, **(self.request_kwargs or {}), **changes})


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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.method, self.data, self.log_response = method, data, log_response
        self.response_filter, self.pagination_function = response_filter, pagination_function

    def execute(self, context: Context) -> Any:
        pages = [self._send(self.method, data=self.data)]
        while self.pagination_function and (changes := self.pagination_function(pages[-1])):
            for name in changes.keys() & {"data", "headers", "extra_options"}:
                if isinstance(first := getattr(self, name), Mapping) and isinstance(changes[name], Mapping):
                    changes = changes | {name: {**first, **changes[name]}}
            pages.append(self._send(self.method, **{"data": self.data} | changes))
        response = pages if self.pagination_function else pages[0]
        for page in pages if self.log_response else ():
            self.log.info("%s", page.text)
        if self.response_check and not _call(self.response_check, response, context):
            raise AirflowException("The response did not pass response_check.")
        if self.response_filter:
            return _call(self.response_filter, response, context)
        return [page.text for page in pages] if self.pagination_function else pages[0].text


class HttpSensor(DeferrableSensor, _Request):
    """Waits until a request succeeds and passes `response_check`. A 404, or a server that is not up, means not yet."""

    template_fields: Sequence[str] = ("endpoint", "request_params", "headers", "http_conn_id")

    def __init__(
        self,
        *,
        method: str = "GET",
        request_params: Any = None,
        response_error_codes_allowlist: Collection[str | int] = (404,),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.method, self.request_params = method, request_params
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
        return _call(self.response_check, response, context) if self.response_check else True

    def trigger(self, context: Context) -> TimeDeltaTrigger:
        return TimeDeltaTrigger(timedelta(seconds=self.poke_interval))
