"""Python functions and MCP servers as tools."""
