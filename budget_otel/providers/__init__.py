"""The one door for model requests: a dialect for each wire format, and the transports that carry them."""
