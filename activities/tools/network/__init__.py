"""What HTTP and MCP tools share: URLs, credentials, connections and the HTTP client."""
