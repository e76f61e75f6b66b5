"""An MCP server over stdio, with an office's directory. It keeps no state, since all episodes share its connection."""

from environments import DIRECTORY
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("directory", log_level="ERROR")


def entry(person: str) -> dict[str, str]:
    if person not in DIRECTORY:
        raise ToolError(f"nobody is called {person}")
    return DIRECTORY[person]


@server.tool()
def boss(person: str) -> str:
    """Look up whom a person reports to."""
    return entry(person)["boss"]


@server.tool()
def desk(person: str) -> str:
    """Look up on which floor a person's desk is."""
    return entry(person)["desk"]


if __name__ == "__main__":
    server.run()
