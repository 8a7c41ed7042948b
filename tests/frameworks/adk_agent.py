# /// script
# dependencies = ["google-adk[a2a]==2.17.1", "a2a-sdk[http-server]==1.4.1", "litellm==1.116.0"]
# ///
"""An agent on Google's Agent Development Kit."""

import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import Agent
from google.adk.models.lite_llm import LiteLlm
from google.adk.tools import FunctionTool

from shop import MODEL, MODEL_URL, PORT, place_order, read_stock

agent = Agent(
    name="shop",
    model=LiteLlm(f"openai/{MODEL}", api_base=MODEL_URL),
    tools=[read_stock, FunctionTool(place_order, require_confirmation=True)],
)

uvicorn.run(to_a2a(agent, port=PORT), port=PORT)
