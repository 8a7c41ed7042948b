"""The demo's agent. It has no model: it counts words, streams a countdown, and asks one question."""

import asyncio
import sys

from a2a.helpers import proto_helpers as new
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater

from hosting import agent_routes, serve


class Demo(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message and context.task_id and context.context_id
        text = context.message.parts[-1].text
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if context.current_task:
            await task.add_artifact([new.new_text_part(f"Noted: a table for {text}.")])
            return await task.complete()
        if "count down" not in text.lower() and "table" not in text.lower():
            answer = f"Your message has {len(text.split())} words."
            return await event_queue.enqueue_event(new.new_text_message(answer, context_id=context.context_id))

        await event_queue.enqueue_event(new.new_task_from_user_message(context.message))
        if "table" in text.lower():
            return await task.requires_input(task.new_agent_message([new.new_text_part("For how many people?")]))
        for number, word in enumerate(["Five, ", "four, ", "three, ", "two, ", "one, ", "lift-off."]):
            await task.add_artifact([new.new_text_part(word)], artifact_id="countdown", append=number > 0)
            await asyncio.sleep(0.9)
        await task.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.task_id and context.context_id
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


if __name__ == "__main__":
    serve(agent_routes(Demo(), "Demo agent", streaming=True), int(sys.argv[1]))
