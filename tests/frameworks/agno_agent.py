# /// script
# dependencies = ["agno[a2a,openai,os,sqlite]==3.3.7", "a2a-sdk[http-server]==1.4.1"]
# ///
"""An agent on Agno."""

import uvicorn
from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai.like import OpenAILike
from agno.os import AgentOS
from agno.tools import tool

from shop import MODEL, MODEL_URL, PORT, place_order, read_stock

model = OpenAILike(id=MODEL, base_url=MODEL_URL)
tools = [read_stock, tool(requires_confirmation=True)(place_order)]
agent = Agent(id="shop", model=model, tools=tools, db=SqliteDb(db_file="shop.db"), telemetry=False)

server = AgentOS(agents=[agent], a2a_interface=True, telemetry=False)
uvicorn.run(server.get_app(), port=PORT)
