"""What the framework adapters share: their tool calls, their model requests and their runs."""
