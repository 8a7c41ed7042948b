"""Serves an executor through the official A2A SDK, on loopback by default."""

import uvicorn
from a2a import types
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore
from starlette.applications import Starlette
from starlette.routing import BaseRoute


def agent_routes(
    executor: AgentExecutor,
    name: str,
    path: str = "",
    version: str = "1.0",
    binding: str = "JSONRPC",
    streaming: bool = False,
) -> list[BaseRoute]:
    """An agent at `path`. Like many real cards, its card names an address that nobody can call."""
    card = types.AgentCard(
        name=name,
        description="A scripted agent with no model behind it.",
        version="7.1",
        capabilities=types.AgentCapabilities(streaming=streaming),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[types.AgentSkill(id="script", name="Script", description="Follows a script.", tags=["test"])],
        supported_interfaces=[
            types.AgentInterface(url=f"http://0.0.0.0:1{path}", protocol_binding=binding, protocol_version=version)
        ],
    )
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
    routes: list[BaseRoute] = [*create_agent_card_routes(card, card_url=f"{path}/.well-known/agent-card.json")]
    if binding == "JSONRPC":
        return [*routes, *create_jsonrpc_routes(handler, path or "/", enable_v0_3_compat=version == "0.3")]
    return [*routes, *create_rest_routes(handler, path_prefix=path, enable_v0_3_compat=version == "0.3")[:-1]]


def serve(routes: list[BaseRoute], port: int, host: str = "127.0.0.1") -> None:
    uvicorn.run(Starlette(routes=routes), host=host, port=port, log_level="warning")
