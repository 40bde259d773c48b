"""The MCP gateway: the agent's tools, behind a process that alone holds their credentials."""
