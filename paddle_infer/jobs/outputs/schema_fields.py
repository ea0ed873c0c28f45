"""Finds the top-level fields that a JSON schema declares."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote


def top_level_fields(schema: Mapping[str, Any] | str | None) -> list[str]:
    """In the schema's order, through `$ref` and through every branch of `allOf`, `anyOf` and `oneOf`."""
    root = json.loads(schema) if isinstance(schema, str) else schema
    names: dict[str, None] = {}
    pending, visited = [root], set[int]()
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping) or id(node) in visited:
            continue
        visited.add(id(node))
        names |= dict.fromkeys(_keyword(node, "properties", Mapping))
        names |= dict.fromkeys(name for name in _keyword(node, "required", list) if isinstance(name, str))
        branches = [branch for keyword in ("allOf", "anyOf", "oneOf") for branch in _keyword(node, keyword, list)]
        pending += reversed([_target(root, node.get("$ref")), *branches])
    return list(names)


def _keyword(node: Mapping[str, Any], name: str, kind: type) -> Any:
    """A malformed keyword is the grammar's to refuse."""
    return node[name] if isinstance(node.get(name), kind) else ()


def _target(root: Any, reference: object) -> Any:
    """What a JSON pointer within the schema names, or None."""
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        children = {str(place): each for place, each in enumerate(node)} if isinstance(node, list) else node
        node = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, Mapping) else None
    return node
