"""Converts jkv's types and errors to and from protobuf messages and OpenAI's JSON."""
