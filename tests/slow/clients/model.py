"""Usage: model.py OWN_SHELL_CALL LOG COMMAND...

Runs a client against a scripted model. It is started in a network namespace, where it has only loopback.
The model first calls keyvm's shell, then the client's own whether or not that is offered, and then ends.
"""

import fcntl
import http.server
import json
import socket
import struct
import subprocess
import sys
import threading

PORT = 8765
IN_SANDBOX = "uname -n | tee sandboxed"
_SET_FLAGS, _UP = 0x8914, 1


def offered(tools, namespace=None):
    """Yields each tool's name and namespace, from any of the four APIs."""
    for tool in tools:
        if inner := tool.get("tools") or tool.get("functionDeclarations"):
            yield from offered(inner, tool.get("name"))
        else:
            yield tool.get("function", tool).get("name") or tool.get("type"), namespace


def messages(call):
    usage = {"input_tokens": 1, "output_tokens": 1}
    start = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    if call:
        block = {"type": "tool_use", "id": call["id"], "name": call["name"], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": call["arguments"]}
    yield {"type": "message_start", "message": start | {"id": call["id"] if call else "end"}}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": "tool_use" if call else "end_turn"},
        "usage": usage,
    }
    yield {"type": "message_stop"}


def responses(call):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    if call:
        item = {"type": "function_call", "call_id": call["id"], **call}
    yield {"type": "response.created", "response": {"id": "r"}}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    yield {"type": "response.completed", "response": {"id": "r"}}


def completions(call):
    delta = {"role": "assistant", "content": "Done."}
    if call:
        function = {"name": call["name"], "arguments": call["arguments"]}
        delta = {
            "role": "assistant",
            "tool_calls": [{"index": 0, "id": call["id"], "type": "function", "function": function}],
        }
    for one, reason in ((delta, None), ({}, "tool_calls" if call else "stop")):
        choices = [{"index": 0, "delta": one, "finish_reason": reason}]
        yield {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices}


def contents(call):
    part = (
        {"functionCall": {"name": call["name"], "args": json.loads(call["arguments"])}}
        if call
        else {"text": "Done."}
    )
    yield {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}


APIS = {
    "/messages": messages,
    "/responses": responses,
    "/completions": completions,
    "GenerateContent": contents,
}


class Model(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = next((api for end, api in APIS.items() if self.path.partition("?")[0].endswith(end)), None)
        if not api:
            self.send_error(404)
            return
        # A request without tools is for a title or a summary.
        tools = list(offered(request.get("tools") or ()))
        call = self._next_call(tools, request) if tools else None
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in api(call):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if api is completions:
            self.wfile.write(b"data: [DONE]\n\n")

    def _next_call(self, tools, request):
        turns = self.server.turns
        turns.append({"tools": [f"{space or ''}{name}" for name, space in tools], "request": request})
        ours = [
            (name, space) for name, space in tools if "keyvm" in f"{space}{name}" and name.endswith("shell")
        ]
        if len(turns) == 1 and ours:
            (name, space), arguments = ours[0], {"command": IN_SANDBOX}
        elif len(turns) == 1 + bool(ours):
            (name, arguments), space = self.server.own_shell_call, None
        else:
            return None
        call = {"id": f"call_{len(turns)}", "name": name, "arguments": json.dumps(arguments)}
        return call | {"namespace": space} if space else call


def main(own_shell_call, log, *command):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    server = http.server.ThreadingHTTPServer(("127.0.0.1", PORT), Model)
    server.turns, server.own_shell_call = [], json.loads(own_shell_call)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        ended = subprocess.run(
            ["setpriv", "--ambient-caps=-all", *command], stdin=subprocess.DEVNULL, timeout=240
        )
    finally:
        with open(log, "w") as file:
            json.dump(server.turns, file)
    sys.exit(ended.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
