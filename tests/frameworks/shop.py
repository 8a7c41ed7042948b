"""The model, the port and the tools of every agent in this folder."""

import asyncio
import os

MODEL = os.environ["MODEL"]
MODEL_URL = os.environ["MODEL_URL"]
PORT = int(os.environ["PORT"])


async def read_stock(item: str) -> str:
    """Say how many of an item are in stock."""
    await asyncio.sleep(2)
    return "resultmarker"


def place_order(item: str) -> str:
    """Order more of an item."""
    return "ordered"
