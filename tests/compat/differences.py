"""Finds what the release has and the checkout lacks. The checkout may always have more."""

JSON_TYPES = {str: "text", bool: "boolean", int: "number", float: "number"}


def lost_entries(released, current):
    """Describes each entry of a flat mapping that is gone or has another value."""
    assert released, "the release gave nothing to compare with"
    lost = []
    for key, value in released.items():
        if key not in current:
            lost.append(f"{key} is gone")
        elif current[key] != value:
            lost.append(f"{key} was {value!r}, and is {current[key]!r}")
    return lost


def lost_fields(released, current):
    """Names each field of a JSON value that is gone or has another type."""
    assert released, "the release gave nothing to compare with"
    return sorted(set(_fields(released, "")) - set(_fields(current, "")))


def _fields(value, path):
    """Yields paths such as `.choices[].text`, and each again with its type unless it is null."""
    yield path
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    elif value is not None:
        yield f"{path}: {JSON_TYPES[type(value)]}"
