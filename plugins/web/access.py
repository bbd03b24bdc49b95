"""Access control: the token, the browser's session, and the allowed hosts and origins."""

from __future__ import annotations

import hmac
import ipaddress
import re
import socket
from datetime import timedelta
from urllib.parse import urlsplit

from flask import Flask, abort, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from werkzeug import Response

from tinyflow import Settings
from tinyflow_plugins.web.request_args import is_api_call

_PUBLIC_ENDPOINTS = {"static", "login", "exchange", "monitor.health"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _matches(given: object, secret: str) -> bool:
    """Whether a client gave this secret. The time that the comparison takes tells nothing about it."""
    if not isinstance(given, str):
        return False
    return hmac.compare_digest(given.strip().encode(errors="replace"), secret.encode())


def _derive_key(token: str, purpose: str) -> str:
    return hmac.new(token.encode(), purpose.encode(), "sha256").hexdigest()


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class AccessControl:
    """Checks every request.

    A browser sends a cookie to every port of its host, so ours only lets it read. To change anything it must also
    send the write key, which it got at login and keeps in storage that no other site or port can reach.
    """

    def __init__(self, settings: Settings, token: str, host: str) -> None:
        self._token = token
        self._write_key = _derive_key(token, "write")
        self._base_url = urlsplit(settings.get("webserver", "base_url", "").lower())
        self._on_all_interfaces = host in ("0.0.0.0", "::")
        own_name = socket.gethostname() if self._on_all_interfaces else host
        configured = settings.get("webserver", "allowed_hosts", "").lower().replace(",", " ").split()
        self._allowed_hosts = {"localhost", "127.0.0.1", "::1", own_name.lower(), *configured}
        if self._base_url.hostname:
            self._allowed_hosts.add(self._base_url.hostname)

    def install(self, app: Flask) -> None:
        app.secret_key = _derive_key(self._token, "session")
        app.config.update(
            SESSION_COOKIE_NAME=f"tinyflow-{_derive_key(self._token, 'name')[:8]}",  # Homes may share a host.
            SESSION_COOKIE_SAMESITE="Lax",
            SESSION_COOKIE_SECURE=self._base_url.scheme == "https",
            SESSION_REFRESH_EACH_REQUEST=False,
            PERMANENT_SESSION_LIFETIME=timedelta(days=30),
        )
        app.before_request(self.check_host_and_origin)
        app.before_request(self.check_credentials)
        app.after_request(self.add_headers)
        app.add_url_rule("/login", view_func=self.login, methods=["GET", "POST"])
        app.add_url_rule("/logout", view_func=self.logout, methods=["POST"])
        app.add_url_rule("/auth/token", view_func=self.exchange, methods=["POST"])

    def _is_allowed_host(self, header: str) -> bool:
        try:
            name = urlsplit(f"//{header}").hostname
        except ValueError:
            return False
        if name is None:
            return False
        if name in self._allowed_hosts:
            return True
        # Only a name can be pointed at us by a stranger's DNS, so on all interfaces any address will do.
        return self._on_all_interfaces and _is_ip_address(name)

    def check_host_and_origin(self) -> None:
        host = request.headers.get("Host", "").lower()
        if not self._is_allowed_host(host):
            abort(403, f"The host {host!r} is not this server's. If it should be, add it to [webserver] allowed_hosts.")
        origin = request.headers.get("Origin")
        allowed_origins = (f"http://{host}", f"https://{host}", f"{self._base_url.scheme}://{self._base_url.netloc}")
        if origin is not None and origin.lower() not in allowed_origins:
            abort(403, f"Requests from {origin!r} are refused. Behind a proxy, set [webserver] base_url.")

    def _has_token(self) -> bool:
        credentials = request.authorization
        if not credentials:
            return False
        if credentials.type == "bearer":
            return _matches(credentials.token, self._token)
        return _matches(credentials.password, self._token)

    def check_credentials(self) -> ResponseReturnValue | None:
        """Let the request through by giving None, or else refuse it or give the login page."""
        if request.endpoint in _PUBLIC_ENDPOINTS or self._has_token():
            return None
        if is_api_call():
            abort(401, "This call needs the token. Send the header: Authorization: Bearer TOKEN")
        is_logged_in = session.get("known")
        if request.method not in ("GET", "HEAD"):
            has_write_key = _matches(request.headers.get("X-Write-Key"), self._write_key)
            if not (is_logged_in and has_write_key):
                abort(403, "This browser may not make changes. Open the login link again.")
        elif not is_logged_in:
            return render_template("login.html", next=request.script_root + request.full_path.rstrip("?")), 401
        return None

    def add_headers(self, response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        if response.status_code == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def login(self) -> ResponseReturnValue:
        target = request.values.get("next", "")
        if not re.fullmatch(r"/(?!/)[^\\#\x00-\x20]*", target):  # Only a path of ours, never another site.
            target = url_for("dag_list.show")
        given = request.values.get("token")
        if not _matches(given, self._token):
            return render_template("login.html", next=target, wrong=given is not None), 401
        session.permanent = True
        session["known"] = True
        return redirect(f"{target}#key={self._write_key}", 303)

    def logout(self) -> ResponseReturnValue:
        session.clear()
        return {"leave": url_for("login")}

    def exchange(self) -> ResponseReturnValue:
        """Trade a password for a token, as Airflow's clients expect. Here the password is the token."""
        body = request.get_json(silent=True)
        if not (isinstance(body, dict) and _matches(body.get("password"), self._token)):
            abort(401, 'Send {"password": TOKEN}. Any user name will do.')
        return {"access_token": self._token}, 201
