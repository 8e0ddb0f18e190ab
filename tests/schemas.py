"""Constraints that are within the limits on size and nesting, yet hard on llguidance."""

WORDS = {"type": "string", "pattern": r"^(\S+\s+){0,99}\S+$", "maxLength": 5000}
SLOW_REGEX = "(?i)" + r"\p{Any}" * 9000  # about half a minute to compile


def chain(length):
    """Compiling recurses once for each link."""
    links = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$defs": links | {str(length): {}}, "$ref": "#/$defs/0"}


def nested_in_many(schema):
    """An object in which a random walk will not get as far as `schema`."""
    properties = {f"p{i}": {"type": "integer"} for i in range(400)} | {"last": {"$ref": "#/$defs/last"}}
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "$defs": {"last": schema},
    }
