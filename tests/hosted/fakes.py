"""Fakes of WebHDFS, Slack and Docker's API: just what their providers ask for, on one HTTP server."""

import base64
import io
import json
import struct
import subprocess
import sys
import tarfile
import tempfile
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qsl, unquote, urlsplit

HDFS = {"/in/2024-03-05/part-0.csv": 3 * 2**20, "/in/late/part-0.csv._COPYING_": 3 * 2**20}


def _hdfs_status(path):
    if str(path) in HDFS:
        return {"type": "FILE", "length": HDFS[str(path)], "pathSuffix": path.name}
    is_folder = any(path in PurePosixPath(file).parents for file in HDFS)
    return is_folder and {"type": "DIRECTORY", "length": 0, "pathSuffix": path.name}


def _result_of_function(environment):
    """Run what `@task.docker` has put into a container's environment, and give its result file as a tar archive."""
    given = dict(entry.split("=", 1) for entry in environment)
    with tempfile.TemporaryDirectory() as folder:
        script, arguments, result = (Path(folder, name) for name in ("script.py", "script.in", "script.out"))
        script.write_bytes(base64.b64decode(given["__PYTHON_SCRIPT"]))
        arguments.write_bytes(base64.b64decode(given["__PYTHON_INPUT"]))
        subprocess.run([sys.executable, "-I", script, arguments, result], check=True)
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            archive.add(result, result.name)
    return packed.getvalue()


class Fakes(BaseHTTPRequestHandler):
    slack, containers, started = [], [], defaultdict(threading.Event)

    def answer(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if url.path.startswith("/webhdfs/v1"):
            self.webhdfs(
                PurePosixPath(unquote(url.path).removeprefix("/webhdfs/v1") or "/"), dict(parse_qsl(url.query))
            )
        elif url.path.startswith("/slack"):
            self.slack.append({"path": url.path, **json.loads(body)})
            self.send({"ok": True} if url.path.startswith("/slack/api") else b"ok")
        else:
            self.docker(url.path.split("/"), body)

    do_GET = do_POST = do_DELETE = answer

    def send(self, body, status=200, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (("Content-Length", len(data)), ("Content-Type", "application/json"), *headers):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def webhdfs(self, path, query):
        if not (status := _hdfs_status(path)):
            error = {"exception": "FileNotFoundException", "message": f"File does not exist: {path}"}
            return self.send({"RemoteException": error}, 404)
        if query["op"] == "GETFILESTATUS":
            return self.send({"FileStatus": status})
        below = {one for file in map(PurePosixPath, HDFS) for one in (file, *file.parents[:-1]) if one.parent == path}
        self.send({"FileStatuses": {"FileStatus": list(map(_hdfs_status, sorted(below)))}})

    def docker(self, parts, body):
        if parts[-1] == "_ping":
            return self.send(b"OK")
        if parts[-1] == "create":
            self.containers.append(json.loads(body))
            return self.send({"Id": str(len(self.containers) - 1)}, 201)
        if parts[-1] in ("attach", "logs"):
            line = f"ran {self.containers[int(parts[-2])]['Cmd'][-1]}\n".encode()
            self.send_response(200)
            self.end_headers()
            self.started[parts[-2]].wait(60)  # The client loses output that arrives along with the headers.
            return self.wfile.write(struct.pack(">BxxxL", 1, len(line)) + line)
        if parts[-1] == "start":
            self.started[parts[-2]].set()
        if parts[-1] == "archive":
            stat = base64.b64encode(json.dumps({"name": "script.out", "size": 1}).encode()).decode()
            packed = _result_of_function(self.containers[int(parts[-2])]["Env"])
            return self.send(packed, headers=[("X-Docker-Container-Path-Stat", stat)])
        if parts[-2:] == ["images", "json"]:
            return self.send([{"Id": "image"}])
        self.send({"ApiVersion": "1.44", "StatusCode": 0, "Config": {"Tty": False}})

    def log_message(self, *arguments):
        pass
