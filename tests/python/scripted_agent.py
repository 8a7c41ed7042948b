"""The agent of the whole-system tests. The last word of a prompt that starts with `/` is its script.

| Word       | The agent                                                |
|------------|----------------------------------------------------------|
| /say-X     | answers `said-X.` in a plain message                     |
| /work-N-X  | runs a task for N seconds, and answers `said-X.`         |
| /stall-N-X | takes N seconds to respond at all, and answers `said-X.` |
| /fail-X    | fails its task, with X in the error text                 |
"""

import asyncio
import re
import sys

from a2a.helpers import proto_helpers as new
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater

from hosting import agent_routes, serve


class Scripted(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message and context.task_id and context.context_id
        verb, *arguments = (re.findall(r"(?<!\S)/([\w-]+)", context.get_user_input()) or ["say-so"])[-1].split("-")
        answer = f"said-{arguments[-1]}."
        if verb == "stall":
            await asyncio.sleep(int(arguments[0]))
        if verb in ("say", "stall"):
            return await event_queue.enqueue_event(new.new_text_message(answer, context_id=context.context_id))

        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await event_queue.enqueue_event(new.new_task_from_user_message(context.message))
        await task.start_work()
        if verb == "fail":
            return await task.failed(task.new_agent_message([new.new_text_part(f"Traceback: {arguments[0]}")]))
        await asyncio.sleep(int(arguments[0]))
        await task.add_artifact([new.new_text_part(answer)])
        await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.task_id and context.context_id
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


if __name__ == "__main__":
    serve(agent_routes(Scripted(), "Scripted"), int(sys.argv[1]))
