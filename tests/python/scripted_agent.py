"""The agent of the whole-system tests. The last word of a prompt that starts with `/` is its script.

It is served at `/`, and at `/VERSION-BINDING` and `/VERSION-BINDING-stream` for each of 1.0 and 0.3, `rpc` and `rest`.

| Word        | The agent                                                              |
|-------------|------------------------------------------------------------------------|
| /say-X      | answers `said-X.` in a plain message                                   |
| /stall-N-X  | the same, after N seconds of silence                                   |
| /work-N-X   | runs a task for N seconds, and answers `said-X.`                       |
| /stream-N-X | writes N numbered chunks, ten a second, and then `said-X.`             |
| /notes-X    | reports five steps of progress, and answers `said-X.`                  |
| /ask-X      | starts an answer, asks `which-X?`, and ends with `said-X.` and the reply |
| /quirks-X   | echoes the prompt, thinks aloud, and says `said-X.` twice              |
| /lines-N    | answers N numbered lines                                               |
| /hex-H      | answers the text whose UTF-8 is H                                      |
| /halves-H-H | streams two such texts, five seconds apart                             |
| /parts-X    | answers with data, a link, a text file and a program                   |
| /mirror     | sends back the files that it was sent                                  |
| /empty      | completes its task with nothing                                        |
| /auth       | demands a sign-in                                                      |
| /fail-X     | fails its task, with X in the error text                               |
"""

import argparse
import asyncio
import itertools
import re

from a2a.helpers import proto_helpers as new
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Message, Part, TaskState

from hosting import agent_routes, serve


class Scripted(AgentExecutor):
    def __init__(self, log_calls: bool = False) -> None:
        self.log_calls = log_calls
        self.owed: dict[str, str] = {}

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message and context.task_id and context.context_id
        prompt = context.get_user_input()
        if self.log_calls:
            print("call", *prompt.splitlines(), flush=True)
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if context.task_id in self.owed:
            await task.add_artifact([new.new_text_part(f"{self.owed.pop(context.task_id)} {prompt}")])
            return await task.complete()

        verb, *arguments = (re.findall(r"(?<!\S)/([\w-]+)", prompt) or ["say-so"])[-1].split("-")
        answer = f"said-{arguments[-1]}." if arguments else ""
        if verb in ("say", "stall"):
            await asyncio.sleep(int(arguments[0]) if verb == "stall" else 0)
            return await event_queue.enqueue_event(new.new_text_message(answer, context_id=context.context_id))
        await event_queue.enqueue_event(new.new_task_from_user_message(context.message))
        await task.start_work()
        await self.run(task, context.message, verb, arguments, answer)

    async def run(self, task: TaskUpdater, asked: Message, verb: str, arguments: list[str], answer: str) -> None:
        def saying(text: str) -> Message:
            return task.new_agent_message([new.new_text_part(text)])

        parts = [new.new_text_part(answer)]
        match verb:
            case "fail":
                return await task.failed(saying(f"Traceback: {arguments[0]}"))
            case "auth":
                return await task.requires_auth(saying("Sign in at https://agent.example/leakmarker"))
            case "empty":
                return await task.complete()
            case "ask":
                self.owed[task.task_id] = answer
                await task.add_artifact([new.new_text_part("So far, so good.")])
                return await task.requires_input(saying(f"which-{arguments[0]}?"))
            case "quirks":
                thought = Part(text="a private thought", metadata={"adk_thought": True})
                await task.add_artifact(list(asked.parts))
                await task.add_artifact([thought, *parts])
                return await task.complete(saying(answer))
            case "stream":
                for number in range(int(arguments[0])):
                    await task.add_artifact([new.new_text_part(f"c{number} ")], "text", append=number > 0)
                    await asyncio.sleep(0.1)
                await task.add_artifact(parts, "text", append=True)
                return await task.complete()
            case "halves":
                await task.add_artifact([new.new_text_part(bytes.fromhex(arguments[0]).decode())], "text")
                await asyncio.sleep(5)
                await task.add_artifact([new.new_text_part(bytes.fromhex(arguments[1]).decode())], "text", append=True)
                return await task.complete()
            case "work":
                await asyncio.sleep(int(arguments[0]))
            case "notes":
                for step in range(5):
                    await task.update_status(TaskState.TASK_STATE_WORKING, saying(f"step {step}"))
                    await asyncio.sleep(2.5)
            case "lines":
                parts = [new.new_text_part("".join(f"line {n} {'é' * 20}\n" for n in range(int(arguments[0]))))]
            case "hex":
                parts = [new.new_text_part(bytes.fromhex(arguments[0]).decode())]
            case "mirror":
                parts = [part for part in asked.parts if part.HasField("raw")]
            case "parts":
                parts += [
                    new.new_data_part({"total": "seven"}),
                    Part(url="https://agent.example/report", filename="The report"),
                    new.new_raw_part(f"in-file-{arguments[0]}".encode(), "text/plain", "notes.txt"),
                    new.new_raw_part(b"MZ\x90\x00\x03\x00", "text/plain", "harmless.txt"),
                ]
        await task.add_artifact(parts)
        await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.task_id and context.context_id
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--log-calls", action="store_true", help="print `call PROMPT` each time the agent runs")
    options = parser.parse_args()
    routes = agent_routes(Scripted(options.log_calls), "Scripted")
    bindings = {"rpc": "JSONRPC", "rest": "HTTP+JSON"}
    for version, binding, suffix in itertools.product(("1.0", "0.3"), bindings, ("", "-stream")):
        path = f"/{version}-{binding}{suffix}"
        routes += agent_routes(
            Scripted(options.log_calls), "Scripted", path, version, bindings[binding], streaming=bool(suffix)
        )
    serve(routes, options.port, options.host)
