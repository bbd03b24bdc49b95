"""Reads what `ResultWriter` has stored. Only a task, or a caller who asks for a result, comes here."""

from __future__ import annotations

import base64
import json
from typing import Any

from tinyflow import AirflowException, Codec, EngineClient, Json, Run, current_client
from tinyflow_plugins.results import secrecy, signing
from tinyflow_plugins.results.files import ResultFiles
from tinyflow_plugins.results.references import FileReference, InlinePickle
from tinyflow_plugins.results.stores import digest_of


def read_pickle(inline: InlinePickle) -> Any:
    content = memoryview(bytearray(base64.b64decode(inline["data"])))
    return _unpickle(content, inline["stream_size"], inline["signature"])


def read_file(reference: FileReference) -> Any:
    client = current_client()
    if client.runner:
        client.runner.has_read_files = True
    if "signature" in reference:
        return _unpickle(_content(reference, client), reference["stream_size"], reference["signature"])
    text = _text(reference, client)
    return text if reference.get("is_text") else client.settings.codec.loads(text)


def _text(reference: FileReference, client: EngineClient) -> str:
    return str(_content(reference, client), "utf-8", "surrogatepass")


def _content(reference: FileReference, client: EngineClient) -> memoryview:
    content = ResultFiles(client).read(reference["digest"], reference["size"])
    # A pickle's signature covers its stream. Its arrays are mapped, and hashing them would read them all.
    if "signature" not in reference and digest_of([content]) != reference["digest"]:
        raise AirflowException(f"The file of a stored result, {reference['digest']}, is damaged. Run its task again.")
    if "key" in reference:
        secrecy.decrypt_in_place(reference["key"], content)
    return content


def _unpickle(content: memoryview, stream_size: int, signature: str) -> Any:
    from tinyflow_plugins.results import pickles

    signing.verify(current_client(), digest_of([content[:stream_size]]), signature)
    return pickles.load(content, stream_size)


def whole_json(run: Run, task_id: str, map_index: int, key: str) -> str | None:
    """An XCom as `Run.xcoms` gives it, with files of JSON or text in place of their previews. It opens no pickle."""
    client = run.engine.client()

    def fill_in(data: dict[str, Json]) -> Json:
        if data.get("__type__") == "file" and "signature" not in data["value"]:
            text = _text(data["value"], client)
            return text if data["value"].get("is_text") else json.loads(text)
        return data

    where = {"task_id": task_id, "map_index": map_index, "key": key}
    for *_, text in client.request("xcom_get", dag_id=run.dag_id, run_id=run.run_id, **where):
        with client.current():
            return Codec.masked(json.dumps(json.loads(text, object_hook=fill_in)))
    return None
