# /// script
# dependencies = [
#   "agent-framework-core==1.29.0", "agent-framework-a2a==1.0.0b261215", "agent-framework-openai==1.19.1",
#   "a2a-sdk[http-server]==1.4.1", "uvicorn",
# ]
# ///
"""An agent on Microsoft Agent Framework."""

import uvicorn
from a2a.server import request_handlers, routes, tasks
from a2a.types import AgentCard
from agent_framework import Agent
from agent_framework.a2a import A2AExecutor
from agent_framework.openai import OpenAIChatCompletionClient
from starlette.applications import Starlette

from shop import MODEL, MODEL_URL, PORT, read_stock

agent = Agent(client=OpenAIChatCompletionClient(model=MODEL, base_url=MODEL_URL), tools=[read_stock])

interface = {"url": f"http://localhost:{PORT}/", "protocol_binding": "JSONRPC", "protocol_version": "1.0"}
card = AgentCard(name="shop", version="1", supported_interfaces=[interface], capabilities={"streaming": True})
handler = request_handlers.DefaultRequestHandler(A2AExecutor(agent), tasks.InMemoryTaskStore(), card)
served = routes.create_agent_card_routes(card) + routes.create_jsonrpc_routes(handler, "/")
uvicorn.run(Starlette(routes=served), port=PORT)
