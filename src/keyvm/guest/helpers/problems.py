"""What goes wrong in a page while it is visited, as a developer's console would show it."""

from keyvm.protocol.messages import Fields

_MOST = 20
_CHARACTERS = 2000
_MAX_REQUESTS = 10_000


def _text(value: Fields) -> str:
    return str(value["value"] if "value" in value else value.get("description", value.get("type")))


class Problems:
    def __init__(self, frame: str) -> None:
        self._frame = frame
        self._urls: dict[str, str] = {}
        self._status: int | None = None
        self._found: dict[str, list[object]] = {"console_errors": [], "exceptions": [], "failed_requests": []}

    def _note(self, kind: str, problem: object) -> None:
        if isinstance(problem, str):
            problem = problem[:_CHARACTERS].encode(errors="replace").decode()
        if len(self._found[kind]) < _MOST and problem not in self._found[kind]:
            self._found[kind].append(problem)

    def _fail(self, url: str | None, **why: object) -> None:
        # The browser asks for an icon by itself.
        if url and not url.endswith("/favicon.ico"):
            self._note("failed_requests", {"url": url[:_CHARACTERS], **why})

    def observe(self, name: str, event: Fields) -> None:
        if name == "Network.requestWillBeSent" and len(self._urls) < _MAX_REQUESTS:
            self._urls[event["requestId"]] = event["request"]["url"][:_CHARACTERS]
        elif name == "Network.responseReceived":
            response = event["response"]
            if event["type"] == "Document" and event.get("frameId") == self._frame:
                self._status = response["status"] if response["url"].startswith("http") else None
            elif response["status"] >= 400:
                self._fail(self._urls.pop(event["requestId"], None), status=response["status"])
        elif name == "Network.loadingFailed" and not event.get("canceled"):
            cause = event.get("corsErrorStatus", {}).get("corsError") or event.get("blockedReason")
            self._fail(
                self._urls.pop(event["requestId"], None), error=f"{event['errorText']} {cause or ''}".strip()
            )
        elif name == "Runtime.consoleAPICalled" and event["type"] in ("error", "assert"):
            self._note("console_errors", " ".join(map(_text, event["args"])))
        elif (
            name == "Log.entryAdded"
            and (entry := event["entry"])["level"] == "error"
            and entry["source"] != "network"
        ):
            self._note("console_errors", entry["text"])
        elif name == "Runtime.exceptionThrown":
            details = event["exceptionDetails"]
            text = _text(details["exception"]) if "exception" in details else details["text"]
            if details.get("url") and "\n    at " not in text:
                text += f"\n    at {details['url']}:{details['lineNumber'] + 1}:{details['columnNumber'] + 1}"
            self._note("exceptions", text)

    def describe(self) -> Fields:
        return {"status": self._status, **self._found}

    def summary(self) -> str:
        return " ".join(str(found[0]) for found in self._found.values() if found)
