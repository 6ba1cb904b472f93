"""Talking to model servers: requests, the wire protocol, retries and remote tokenizing."""
