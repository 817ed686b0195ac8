"""Making a valid request to every route of the API, from its own description."""

import importlib
import json
import pkgutil
import re
import uuid

import pytest
from fastapi.routing import APIWebSocketRoute
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import keyvm.server.api

# Values by field, where a schema's simplest one would be refused. A request that is not valid fails the walk.
VALUES = {
    "email": "someone@example.com",
    "signal": "SIGTERM",
    "path": "/home/user/a",
    "paths": ["/a"],
    "mount_path": "/data",
    "url": "https://example.com/a",
    "sha256": "0" * 64,
    "name": "NAME",
    "new_password": "a" * 12,
    "idle_policy": "never",
    "action": "screenshot",
    "actions": [{"action": "screenshot"}],
    "data": "",
    "recipe": {"base": "minimal"},
    "base": "minimal",
    "operation_id": "0",
    "nonce": "0" * 32,
    "site": "https://example.com",
    "host": "example.com",
    "variables": {"NAME": "a"},
}
# By a path's end, where a schema does not say all that is required.
BODIES = {"caps": {"memory_mib": 512}, "answer": {"decision": "allow_once"}}


def simplest(schema, document, name=None):
    if name in VALUES and "enum" not in schema:
        return VALUES[name]
    if "$ref" in schema:
        return simplest(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]], document)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return simplest(choices[0], document)
    if "const" in schema or "enum" in schema:
        return schema.get("const") or schema["enum"][0]
    if schema.get("type") == "object":
        return {one: simplest(schema["properties"][one], document, one) for one in schema.get("required", ())}
    if schema.get("type") == "array":
        return [simplest(schema["items"], document)] * schema.get("minItems", 0)
    return {"string": "a", "boolean": True}.get(schema.get("type"), int(schema.get("minimum", 1)))


def requests_in(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            needed = (
                one for one in operation.get("parameters", ()) if one["in"] == "query" and one["required"]
            )
            options = {
                "params": {one["name"]: simplest(one["schema"], document, one["name"]) for one in needed}
            }
            if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
                options["json"] = simplest(body["schema"], document)
            if whole := BODIES.get(path.rpartition("/")[2]):
                options["json"] = whole
            yield method.upper(), path, options
    for module in pkgutil.iter_modules(keyvm.server.api.__path__):
        router = getattr(importlib.import_module(f"keyvm.server.api.{module.name}"), "router", None)
        yield from (
            ("SOCKET", route.path, {})
            for route in getattr(router, "routes", ())
            if isinstance(route, APIWebSocketRoute)
        )


class Walk:
    """A subclass has the `server`, the `requests`, and the `ids` that fill in their paths."""

    def answer(self, request, token, ids, **more):
        """The status, and the error or else the whole text, with the ids taken out of an error."""
        method, path, options = request
        known = ids | {"port": 8000, "pid": 2, "number": 1, "execution_id": "a" * 8}
        known |= {"cell_id": "a" * 8, "watch_id": "a" * 32, "context": "a"}
        path = re.sub(r"{(\w+)}", lambda name: str(known[name[1]]), path)
        if method == "SOCKET":
            headers = {"Authorization": f"Bearer {token}"} | (
                {"X-Keyvm-Project": more["project"]} if more else {}
            )
            with pytest.raises(InvalidStatus) as refused:
                connect(self.server.url.replace("http", "ws") + path, additional_headers=headers, proxy=None)
            status, text = refused.value.response.status_code, refused.value.response.body.decode()
        else:
            response = self.server.send(method, path, token, **options, **more)
            status, text = response.status_code, response.text
        if status >= 400:
            text = json.dumps(json.loads(text)["error"] | {"request_id": None})
            text = re.sub("|".join(ids.values()), "ID", text)
        return status, text

    def require_shut_out(self, token, ids, **more):
        """What names one of the ids is refused, and as an id of nothing would be. The rest shows none."""
        nothing, wrong = self.ids | {name: str(uuid.uuid4()) for name in ids}, []
        for request in self.requests:
            if any(f"{{{name}}}" in request[1] for name in ids):
                real, other = (self.answer(request, token, one, **more) for one in (self.ids, nothing))
                if real[0] not in (401, 403, 404) or real != other:
                    wrong.append((*request[:2], real, other))
            elif request[0] == "GET":
                status, text = self.answer(request, token, self.ids, **more)
                if status < 400 and any(
                    value in text for name, value in ids.items() if name != "project_id" or ids is self.ids
                ):
                    wrong.append((*request[:2], text))
        assert wrong == []
