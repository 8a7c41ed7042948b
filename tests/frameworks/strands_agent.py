# /// script
# dependencies = ["strands-agents[a2a,openai]==1.72.0"]
# ///
"""An agent on Strands."""

from strands import Agent, ToolContext, tool
from strands.models.openai import OpenAIModel
from strands.multiagent.a2a import A2AServer

import shop
from shop import MODEL, MODEL_URL, PORT


@tool(context=True)
def place_order(item: str, tool_context: ToolContext) -> str:
    """Order more of an item, once a person agrees."""
    agreed = tool_context.interrupt("order", reason=f"Order more {item}?")
    return shop.place_order(item) if agreed == "yes" else "not ordered"


def new_agent(context_id: str) -> Agent:
    model = OpenAIModel(model_id=MODEL, client_args={"base_url": MODEL_URL})
    tools = [tool(shop.read_stock), place_order]
    return Agent(model, name="shop", description="Minds the shop.", tools=tools, callback_handler=None)


A2AServer(agent_factory=new_agent, port=PORT).serve()
