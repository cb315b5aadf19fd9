"""Model requests: their usage, their prices, and the policy that every adapter shares."""
