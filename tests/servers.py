"""Real HTTP and SMTP servers on loopback, for the connection hooks to talk to."""

import datetime
import email
import email.policy
import ipaddress
import json
import socket
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def certificate(folder):
    """A server's TLS context for 127.0.0.1, and the file with which a client can trust it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed, pem = builder.add_extension(hosts, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := folder / "server.pem").write_bytes(signed.public_bytes(pem) + private)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(path)
    return context, str(path)


@contextmanager
def http_server(context=None):
    """Gives the (status, headers, body) in `answers` one by one. After those it echoes each request as JSON."""
    state = SimpleNamespace(requests=[], answers=[], release=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            state.requests.append({"method": self.command, "path": self.path, "body": body, **self.headers})
            if self.path == "/hang":
                return state.release.wait(60)
            status, headers, text = state.answers.pop(0) if state.answers else (200, {}, json.dumps(state.requests[-1]))
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(text.encode())}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_POST = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        state.port = server.server_port
        state.url = f"{'https' if context else 'http'}://127.0.0.1:{state.port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield state
        finally:
            state.release.set()
            server.shutdown()


@contextmanager
def smtp_server(**options):
    """Keeps each message in `messages`, with its `recipients`, and each login in `logins`.

    It refuses the addresses in `unknown`.
    """
    from aiosmtpd.controller import Controller
    from aiosmtpd.smtp import AuthResult

    state = SimpleNamespace(messages=[], logins=[], unknown=set(), port=free_port())

    class Handler:
        async def handle_RCPT(self, server, session, envelope, address, options):
            if address in state.unknown:
                return "550 No such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            message = email.message_from_bytes(envelope.content, policy=email.policy.default)
            message.recipients = envelope.rcpt_tos
            message.sender = envelope.mail_from
            state.messages.append(message)
            return "250 OK"

    def authenticate(server, session, envelope, mechanism, data):
        state.logins.append((data.login.decode(), data.password.decode()))
        return AuthResult(success=True)

    options |= {"authenticator": authenticate, "server_hostname": "test", "ready_timeout": 60}
    (controller := Controller(Handler(), "127.0.0.1", state.port, **options)).start()
    try:
        yield state
    finally:
        controller.stop()
