# /// script
# dependencies = [
#   "langgraph-cli[inmem]==0.4.40", "langgraph-api==0.16.7", "langchain==1.7.1", "langchain-openai==1.8.11",
# ]
# ///
"""An agent on LangGraph's server, which imports this file again to get its graph."""

import json
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.chat_models import init_chat_model
from langgraph_cli.cli import cli

from shop import MODEL, MODEL_URL, PORT, place_order, read_stock

agent = create_agent(
    init_chat_model(f"openai:{MODEL}", base_url=MODEL_URL),
    tools=[read_stock, place_order],
    middleware=[HumanInTheLoopMiddleware(interrupt_on={"place_order": True})],
)

if __name__ == "__main__":
    Path("langgraph.json").write_text(json.dumps({"dependencies": ["."], "graphs": {"shop": f"{__file__}:agent"}}))
    cli(["dev", "--port", str(PORT), "--no-browser", "--no-reload"])
