"""A model server for the agent frameworks. It speaks chat completions, and the last `/word` of a prompt is its script.

| Word    | The model                                                                 |
|---------|---------------------------------------------------------------------------|
| /answer | says ANSWER                                                               |
| /count  | counts to forty, over four seconds                                        |
| /reason | reasons, and then says ANSWER                                             |
| /tool   | says PREAMBLE, calls `read_stock`, and says ANSWER once it has the result |
| /order  | calls `place_order`, and says ANSWER once it has the result               |
| /refuse | answers HTTP 400                                                          |
"""

import asyncio
import json
import re
import sys
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from hosting import serve

Json = dict[str, Any]

ANSWER = "We have two red pens and two red pads."
PREAMBLE = "Let me check. "
CALLS = {"tool": ("read_stock", {"item": "argumentmarker"}), "order": ("place_order", {"item": "pens"})}


def script_of(messages: list[Json]) -> str:
    """The script of the latest prompt, or `answer` once its tool has run."""
    script = "answer"
    for message in messages:
        if message["role"] == "tool":
            script = "answer"
        elif message["role"] == "user":
            script = [script, *re.findall(r"/(answer|count|reason|tool|order|refuse)\b", json.dumps(message))][-1]
    return script


def reply_to(script: str) -> Json:
    if script == "count":
        return {"content": " ".join(map(str, range(1, 41)))}
    if script == "reason":
        return {"reasoning_content": "Some thoughtmarker, kept to myself.", "content": ANSWER}
    if script in CALLS:
        name, arguments = CALLS[script]
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"call_{uuid.uuid4().hex[:12]}", "type": "function", "function": function}
        return {"content": PREAMBLE if script == "tool" else None, "tool_calls": [call]}
    return {"content": ANSWER}


async def chunks(envelope: Json, reply: Json, finish: str, pause: float) -> AsyncIterator[str]:
    def event(delta: Json, finish: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return f"data: {json.dumps({**envelope, 'object': 'chat.completion.chunk', 'choices': [choice]})}\n\n"

    yield event({"role": "assistant"})
    for field, value in reply.items():
        for token in re.split(r"(?= \S)", value) if isinstance(value, str) else [value]:
            yield event({field: token})
            await asyncio.sleep(pause)
    yield event({}, finish)
    yield "data: [DONE]\n\n"


async def complete(request: Request) -> Response:
    body = await request.json()
    script = script_of(body["messages"])
    if script == "refuse":
        return JSONResponse({"error": {"message": "errormarker", "type": "invalid_request_error"}}, 400)
    reply = reply_to(script)
    envelope = {"id": f"chatcmpl-{uuid.uuid4().hex[:12]}", "created": 0, "model": body["model"]}
    finish = "tool_calls" if "tool_calls" in reply else "stop"
    if body.get("stream"):
        pause = 0.1 if script == "count" else 0.02
        return StreamingResponse(chunks(envelope, reply, finish, pause), media_type="text/event-stream")
    choice = {"index": 0, "message": {"role": "assistant", **reply}, "finish_reason": finish}
    usage = {"prompt_tokens": 12, "completion_tokens": 9, "total_tokens": 21}
    return JSONResponse({**envelope, "object": "chat.completion", "choices": [choice], "usage": usage})


async def models(_: Request) -> Response:
    return JSONResponse({"object": "list", "data": [{"id": "scripted", "object": "model"}]})


if __name__ == "__main__":
    serve([Route("/v1/chat/completions", complete, methods=["POST"]), Route("/v1/models", models)], int(sys.argv[1]))
