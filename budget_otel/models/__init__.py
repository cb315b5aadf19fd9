"""One model request: its identity, its size, its hold, its last answer and its price."""
