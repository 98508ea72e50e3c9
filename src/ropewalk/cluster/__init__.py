"""Runs work on a Ray cluster. Ray does the scheduling, the retries and the transport."""
