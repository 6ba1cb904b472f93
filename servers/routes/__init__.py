"""Translates between the wire protocol's bodies and the engine's sequences, a module a route."""
