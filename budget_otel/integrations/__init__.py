"""One thin module for each SDK or framework: translation only, no policy."""
