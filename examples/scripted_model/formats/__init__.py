"""One class for each wire format. An instance is one request."""
