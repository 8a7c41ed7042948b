"""Records what a running A2A agent sends for each script of the scripted model, for the appservice's table tests.

Usage: python record.py URL 1.0|0.3 > appservice/src/backend/a2a/tests/recordings/NAME.jsonl

Each line is one response or event: its script, its call (`stream`, `poll`, or either after an `answer` to a
question), and its body.
"""

import json
import sys
import uuid
from typing import Any
from urllib.request import Request, urlopen

Json = dict[str, Any]

URL, VERSION = sys.argv[1:]
IS_LEGACY = VERSION == "0.3"


def call(method: str, params: Json) -> list[Json]:
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
    accept = "text/event-stream" if "tream" in method else "application/json"
    headers = {"Content-Type": "application/json", "A2A-Version": VERSION, "Accept": accept}
    with urlopen(Request(URL, body, headers), timeout=60) as response:
        text = response.read().decode()
    events = [line.removeprefix("data:") for line in text.splitlines() if line.startswith("data:")]
    return [json.loads(event) for event in events or [text]]


def turn(script: str, text: str, ids: Json, prefix: str = "") -> Json:
    """Streams one turn, polls its task afterwards, and returns the task's IDs."""
    message: Json = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": text}], **ids}
    if IS_LEGACY:
        message |= {"kind": "message", "role": "user", "parts": [{"kind": "text", "text": text}]}
    stream = call("message/stream" if IS_LEGACY else "SendStreamingMessage", {"message": message})
    if "taskId" not in ids:
        first = stream[0]["result"] if IS_LEGACY else next(iter(stream[0]["result"].values()))
        ids = {"taskId": first.get("taskId") or first["id"], "contextId": first["contextId"]}
    poll = call("tasks/get" if IS_LEGACY else "GetTask", {"id": ids["taskId"]})
    for name, bodies in [("stream", stream), ("poll", poll)]:
        for body in bodies:
            line = {"script": script, "call": prefix + name, "sent": message["messageId"], "body": body}
            print(json.dumps(line, separators=(",", ":")))
    return ids


if __name__ == "__main__":
    context = {"contextId": turn("answer", "/answer", {"contextId": str(uuid.uuid4())})["contextId"]}
    # In the same context, because some servers put earlier turns in a task's history.
    for script in ["reason", "tool", "refuse"]:
        turn(script, f"/{script}", context)
    turn("order", "yes", turn("order", "/order", {"contextId": str(uuid.uuid4())}), "answer ")
