"""One piece of code, and what its kernel has said about it."""

import asyncio
import json
import re

from keyvm.protocol.messages import Fields
from keyvm.protocol.output import Output

_KEPT_TEXT_BYTES = 512 << 10
_MAX_OUTPUTS = 100
_MAX_OUTPUT_BYTES = 16 << 20
_MAX_ERROR_CHARACTERS = 32_000
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def _plain(text: object) -> str:
    plain = _COLOURS.sub("", str(text))
    half = _MAX_ERROR_CHARACTERS // 2
    return plain if len(plain) <= 2 * half else f"{plain[:half]}\n[…]\n{plain[-half:]}"


class Cell:
    def __init__(self) -> None:
        self.fields: Fields = {"state": "running", "omitted_outputs": 0}
        self.changed = asyncio.Event()
        self.ended = asyncio.Event()
        # This becomes `timed_out` or `interrupted` when the cell is told to stop.
        self.stopped_as: str | None = None
        self.stop_asked = asyncio.Event()
        self.streams = {"stdout": Output(), "stderr": Output()}
        # Each output is kept with its size, and with the id under which the code may replace it.
        self._outputs: list[tuple[object, int, Fields]] = []

    def stop(self, state: str) -> None:
        self.stopped_as = self.stopped_as or state
        self.stop_asked.set()

    def end(self, state: str, note: str | None = None) -> None:
        if not self.ended.is_set():
            self.fields |= {"state": state} | ({"note": note} if note else {})
            self.ended.set()
            self.changed.set()

    def take(self, kind: str, content: Fields | None) -> None:
        """Note a message of the kernel's. One that was too large has no content."""
        if self.ended.is_set():
            return
        if content is None:
            self.fields["omitted_outputs"] += 1
        elif kind == "stream":
            stream = self.streams["stderr" if content["name"] == "stderr" else "stdout"]
            stream.append(str(content["text"]).encode(errors="replace"))
            stream.trim(_KEPT_TEXT_BYTES, _KEPT_TEXT_BYTES)
            self.changed.set()
        elif kind == "execute_input":
            self.fields["execution_count"] = content["execution_count"]
        elif kind == "error":
            texts = content["ename"], content["evalue"], "\n".join(content["traceback"])
            # On the link, a field named `error` would make the answer a refusal.
            self.fields["exception"] = dict(
                zip(("name", "message", "traceback"), map(_plain, texts), strict=True)
            )
        elif kind == "clear_output":
            self._outputs.clear()
        elif kind in ("execute_result", "display_data", "update_display_data"):
            self._show(kind, content)

    def _show(self, kind: str, content: Fields) -> None:
        name = (content.get("transient") or {}).get("display_id")
        if kind == "update_display_data":
            self._outputs = [output for output in self._outputs if output[0] != name]
        size = len(json.dumps(content["data"]))
        room = _MAX_OUTPUT_BYTES - sum(output[1] for output in self._outputs)
        is_value = kind == "execute_result"
        if size > room or (len(self._outputs) >= _MAX_OUTPUTS and not is_value):
            self.fields["omitted_outputs"] += 1
        else:
            self._outputs.append((name, size, {"is_value": is_value, "data": content["data"]}))

    def forget_output(self) -> None:
        self.fields["omitted_outputs"] += len(self._outputs)
        self._outputs.clear()
        for stream in self.streams.values():
            stream.trim(0, 0)

    def describe(self, offsets: dict[str, int] | None) -> Fields:
        """Describe the cell with its text from these offsets on, or else with its start and its end."""
        fields = self.fields | {f"{name}_size": stream.size for name, stream in self.streams.items()}
        for name, stream in self.streams.items():
            start = offsets[name] if offsets else 0
            at, head = stream.read(start, stream.size)
            resumed, tail = stream.read(at + len(head), stream.size)
            gaps = [
                b"\n[%d bytes omitted]\n" % size * bool(size)
                for size in (at - start, resumed - at - len(head))
            ]
            fields[name] = (gaps[0] + head + gaps[1] + tail).decode(errors="replace")
        return fields | {"outputs": [output[2] for output in self._outputs if self.ended.is_set()]}
