"""An MCP server that answers to its caller's budget. In another process, it would need a shared store."""

import asyncio

from mcp import Client
from mcp.server.mcpserver import MCPServer

from budget_otel import Budget
from budget_otel.integrations.mcp import BudgetMiddleware

server = MCPServer("shop", middleware=[BudgetMiddleware()])


@server.tool()
def find_order(order_id: str) -> str:
    """Look up one order."""
    return f"Order {order_id} has shipped."


async def main():
    async with Client(server) as client, Budget("question", tool_calls=2).run() as run:
        for order_id in ("1001", "1002", "1003"):
            print((await client.call_tool("find_order", {"order_id": order_id})).content[0].text)
    print(f"\n{run}")


asyncio.run(main())
