"""Who may ask: the token, the browser's session, and the hosts and origins that are ours."""

from __future__ import annotations

import hmac
import ipaddress
import re
import socket
from contextlib import suppress
from datetime import timedelta
from urllib.parse import urlsplit

from flask import Flask, abort, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from werkzeug import Response

from tinyflow import Settings
from tinyflow_plugins.web.request_args import is_api_call

_OPEN = {"static", "login", "exchange", "monitor.health"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _same(given: object, expected: str) -> bool:
    return isinstance(given, str) and hmac.compare_digest(given.strip().encode(errors="replace"), expected.encode())


class Gate:
    """Checks every request.

    A browser sends a cookie to every port of its host, so ours only lets it read. To change anything it must also
    send the write key, which it got at login and keeps in storage that no other site or port can reach.
    """

    def __init__(self, settings: Settings, token: str, host: str) -> None:
        self._token, self._write_key = token, self._derive(token, "write")
        self._base = urlsplit(settings.get("webserver", "base_url", "").lower())
        listed = settings.get("webserver", "allowed_hosts", "").lower().replace(",", " ").split()
        self._everywhere = host in ("0.0.0.0", "::")
        own = socket.gethostname() if self._everywhere else host
        self._hosts = {"localhost", "127.0.0.1", "::1", own.lower(), self._base.hostname, *listed} - {None}

    @staticmethod
    def _derive(token: str, purpose: str) -> str:
        return hmac.new(token.encode(), purpose.encode(), "sha256").hexdigest()

    def install(self, app: Flask) -> None:
        app.secret_key = self._derive(self._token, "session")
        app.config.update(
            SESSION_COOKIE_NAME=f"tinyflow-{self._derive(self._token, 'name')[:8]}",  # Homes may share a host.
            SESSION_COOKIE_SAMESITE="Lax",
            SESSION_COOKIE_SECURE=self._base.scheme == "https",
            SESSION_REFRESH_EACH_REQUEST=False,
            PERMANENT_SESSION_LIFETIME=timedelta(days=30),
        )
        app.before_request(self.check)
        app.after_request(self.protect)
        app.add_url_rule("/login", view_func=self.login, methods=["GET", "POST"])
        app.add_url_rule("/logout", view_func=self.logout, methods=["POST"])
        app.add_url_rule("/auth/token", view_func=self.exchange, methods=["POST"])

    def _is_our_host(self, header: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{header}").hostname
            # Only a name can be pointed at us by a stranger's DNS, so on all interfaces any address will do.
            return name in self._hosts or (self._everywhere and bool(ipaddress.ip_address(name or "")))
        return False

    def _has_token(self) -> bool:
        given = request.authorization
        return bool(given and _same(given.token if given.type == "bearer" else given.password, self._token))

    def check(self) -> ResponseReturnValue | None:
        host, origin = request.headers.get("Host", "").lower(), request.headers.get("Origin")
        if not self._is_our_host(host):
            abort(403, f"The host {host!r} is not this server's. If it should be, add it to [webserver] allowed_hosts.")
        ours = (f"http://{host}", f"https://{host}", f"{self._base.scheme}://{self._base.netloc}")
        if origin is not None and origin.lower() not in ours:
            abort(403, f"Requests from {origin!r} are refused. Behind a proxy, set [webserver] base_url.")
        if request.endpoint in _OPEN or self._has_token():
            return None
        if is_api_call():
            abort(401, "This call needs the token. Send the header: Authorization: Bearer TOKEN")
        if request.method not in ("GET", "HEAD"):
            if not (session.get("known") and _same(request.headers.get("X-Write-Key"), self._write_key)):
                abort(403, "This browser may not make changes. Open the login link again.")
        elif not session.get("known"):
            return render_template("login.html", next=request.script_root + request.full_path.rstrip("?")), 401
        return None

    def protect(self, response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        if response.status_code == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def login(self) -> ResponseReturnValue:
        given, target = request.values.get("token"), request.values.get("next", "")
        if not re.fullmatch(r"/(?!/)[^\\#\x00-\x20]*", target):  # Only a path of ours, never another site.
            target = url_for("pages.dags")
        if not _same(given, self._token):
            return render_template("login.html", next=target, wrong=given is not None), 401
        session.permanent = session["known"] = True
        return redirect(f"{target}#key={self._write_key}", 303)

    def logout(self) -> ResponseReturnValue:
        session.clear()
        return {"leave": url_for("login")}

    def exchange(self) -> ResponseReturnValue:
        """Airflow's clients trade a password for a token. Here the password is the token."""
        body = request.get_json(silent=True)
        if not (isinstance(body, dict) and _same(body.get("password"), self._token)):
            abort(401, 'Send {"password": TOKEN}. Any user name will do.')
        return {"access_token": self._token}, 201
