"""Turns a task's value into the text of its XCom: JSON, a signed pickle, or a reference to a file."""

from __future__ import annotations

import base64
import functools
import json
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

from tinyflow import RETURN_KEY, AirflowException, Codec, Redactor, Serializer, Settings, TaskRunner, item_key
from tinyflow_plugins.results.plain import is_plain

if TYPE_CHECKING:
    from tinyflow_plugins.results.references import FileReference, InlinePickle

_LARGEST_INLINE = 64 << 10
_LARGEST_INLINE_IN_ALL = 4 << 20  # For the elements that a task expands over, unless each is no more than a page.
_SPLIT_KINDS = (list, tuple, set, frozenset)


@functools.lru_cache(8)
def _custom_serializers(settings: Settings) -> list[Serializer]:
    serializers: list[Serializer] = []
    for plugin in settings.plugins.hook.tinyflow_serializers.get_hookimpls():
        if not plugin.plugin_name.startswith("tinyflow_plugins."):
            serializers += cast("Iterable[Serializer] | None", plugin.function()) or ()
    return serializers


def _tagged(name: str, text: str) -> str:
    return f'{{"__type__": "{name}", "value": {text}}}'


def _joined(kind: type, texts: Iterable[str]) -> str:
    items = f"[{', '.join(texts)}]"
    return items if kind is list else _tagged(kind.__name__, items)


class ResultWriter:
    """Encodes one value of a try. With no `key` it is no XCom, and so cannot keep a file from being swept."""

    def __init__(self, runner: TaskRunner, key: str | None) -> None:
        self._runner = runner
        self._key = key
        self._client = runner.client
        self._settings = runner.client.settings
        self._custom = _custom_serializers(self._settings)
        self._may_pickle = runner.dag.dialect.name == "tinyflow"
        self._largest_inline = _LARGEST_INLINE if key and runner.client.spool else float("inf")
        self._is_element = False
        self._bytes_in_files = 0

    def encode(self, value: Any) -> str:
        if type(value) is str and len(value) > self._largest_inline:
            return self._write_text(value)
        if self._key in self._runner.request.feeds:
            length = operator.length_hint(value) or 1
            self._largest_inline = min(self._largest_inline, max(4096, _LARGEST_INLINE_IN_ALL // length))
        text = self._as_json(value)
        if text is None or len(text) > self._largest_inline:
            text = self._from_parts(value) or self._by_element(value, text) or self._encode_whole(value, text)
        self._check_size(len(text))
        return text

    def _as_json(self, value: Any) -> str | None:
        """None if the value must be pickled."""
        if self._may_pickle and not is_plain(value, self._custom):
            return None
        if self._key:
            return self._settings.codec.dumps(value, self._runner.dag.dialect)
        return self._settings.codec.dumps(value)

    def _from_parts(self, value: Any) -> str | None:
        """A result whose parts are XComs as well is made of those, so that nothing is stored twice."""
        if self._key != RETURN_KEY or not self._may_pickle:
            return None
        pushed = self._runner.pushed
        task = self._runner.task
        if type(value) is dict and task.multiple_outputs:
            return _joined(dict, (f"[{json.dumps(key)}, {pushed[key][0]}]" for key in value))
        if type(value) is tuple and task.used_items.issuperset(range(len(value))):
            return _joined(tuple, (pushed[item_key(index)][0] for index in range(len(value))))
        return None

    def _by_element(self, value: Any, text: str | None) -> str | None:
        """A collection that a task expands over is stored element by element, so that each instance reads only one."""
        if self._key not in self._runner.request.feeds or type(value) not in _SPLIT_KINDS:
            return None
        self._is_element = True
        texts = map(self._as_json, value) if text is None else Codec.elements(text)
        return _joined(type(value), map(self._encode_whole, value, texts))

    def _encode_whole(self, value: Any, text: str | None) -> str:
        if text is None:
            return self._pickle(value)
        if len(text) <= self._largest_inline:
            return text
        secrets = [secret for secret in self._secrets if json.dumps(secret)[1:-1] in text]
        return _tagged("file", json.dumps(self._write([memoryview(text.encode())], value, secrets)))

    def _write_text(self, text: str) -> str:
        """Escaping a long string for JSON would take longer than writing it."""
        secrets = [secret for secret in self._secrets if secret in text]
        reference = self._write([memoryview(text.encode(errors="surrogatepass"))], text, secrets)
        reference["is_text"] = True
        return _tagged("file", json.dumps(reference))

    @functools.cached_property
    def _secrets(self) -> list[str]:
        return sorted(Redactor(self._settings, self._client.secrets).secrets)

    def _preview(self, value: Any, secrets: Sequence[str]) -> str:
        from tinyflow_plugins.results.previews import preview_of

        if secrets:  # A library that shortens long text could leave half of one, which no mask would match.
            return f"{type(value).__name__} that holds a secret"
        return preview_of(value, is_brief=self._is_element)

    def _pickle(self, value: Any) -> str:
        from tinyflow_plugins.results import pickles, secrecy, signing, stores

        pickled = pickles.dump(value, self._custom)
        content = pickled.content()
        stream_size = sum(map(len, pickled.stream))
        secrets = secrecy.secrets_in(pickled.parts_with_text(), self._secrets)
        if sum(map(len, content)) * 4 // 3 <= self._largest_inline:
            inline: InlinePickle = {
                "data": base64.b64encode(b"".join(content)).decode(),
                "stream_size": stream_size,
                "signature": signing.sign(self._client, stores.digest_of(pickled.stream)),
                "preview": self._preview(value, secrets),
            }
            if secrets:
                inline["secrets"] = secrets
            return _tagged("pickle", json.dumps(inline))
        reference = self._write(content, value, secrets)
        is_only_stream = not (pickled.buffers or secrets)
        stream_digest = reference["digest"] if is_only_stream else stores.digest_of(pickled.stream)
        reference["stream_size"] = stream_size
        reference["signature"] = signing.sign(self._client, stream_digest)
        return _tagged("file", json.dumps(reference))

    def _write(self, content: list[memoryview], value: Any, secrets: list[str]) -> FileReference:
        from tinyflow_plugins.results import secrecy
        from tinyflow_plugins.results.files import ResultFiles

        size = sum(map(len, content))
        self._check_size(size)
        self._bytes_in_files += size
        key = None
        if secrets:
            key, content = secrecy.encrypt(content)
        digest = ResultFiles(self._client).write(content)
        reference: FileReference = {"digest": digest, "size": size, "preview": self._preview(value, secrets)}
        if key:
            reference["key"] = key
            reference["secrets"] = secrets
        return reference

    def _check_size(self, more: int) -> None:
        size = self._bytes_in_files + more
        limit = self._settings.getint("core", "max_xcom_bytes") if size > 1000 else 0  # Reading a setting is slow.
        if 0 < limit < size:
            raise AirflowException(
                f"XCom {self._key!r} takes {size:,} bytes, and the limit, [core] max_xcom_bytes, is {limit:,}. "
                "Raise that, or write the data to a file and pass its path."
            )
