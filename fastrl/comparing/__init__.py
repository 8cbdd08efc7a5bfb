"""What `fastrl compare` does with runs: it groups them, summarises their scores, and shows the result."""
