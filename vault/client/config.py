"""Reads the servers of an `.mcp.json`, or of an agent definition in JSON or YAML.

A key that appears twice is refused: a parser would keep only one of the two, and the other may be a
token or a tool policy.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vault.client.errors import InputError
from vault.client.files import read_text

if TYPE_CHECKING:
    from yaml import MarkedYAMLError

_FENCE = "remove the ``` lines of the Markdown that it was copied from"
# The Agent SDK's, an agent definition's, and VS Code's.
_SERVER_KEYS = ("mcpServers", "mcp_servers", "servers")
# A few lines of YAML aliases can stand for gigabytes.
_MAX_YAML_VALUES = 100_000


@dataclass(frozen=True, repr=False)
class Config:
    document: dict[str, Any]
    servers_key: str

    @property
    def servers(self) -> Any:
        """A list or a map of objects."""
        return self.document[self.servers_key]

    @property
    def tools(self) -> Any:
        return self.document.get("tools")


def read_config(path: Path) -> Config:
    document = read_object(path)
    keys = [key for key in _SERVER_KEYS if key in document]
    if len(keys) != 1:
        raise InputError(
            f"{path} must have one of `mcpServers`, `mcp_servers` and `servers` at its top level."
        )
    # Other keys are ignored, and a policy must not be ignored for a slip of the shift key.
    if any(key != "tools" and key.strip().lower() == "tools" for key in document):
        raise InputError(f"{path} must spell `tools` in lower case, with no space around it.")
    servers = document[keys[0]]
    entries = list(servers.values()) if isinstance(servers, dict) else servers
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InputError(f"{path}: `{keys[0]}` must be a map or a list, with an object for each server.")
    return Config(document, keys[0])


def read_object(path: Path) -> dict[str, Any]:
    """A file whose name ends in `.yaml` or `.yml` is YAML, and any other is JSON."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    text, source = read_text(path), str(path)
    if not text.strip():
        raise InputError(f"{source} is empty.")
    try:
        document = _parse_yaml(text, source) if is_yaml else _parse_json(text, source)
    except RecursionError:
        raise InputError(f"{source} is nested too deeply.") from None
    except (ValueError, TypeError):
        raise InputError(f"{source} has an unreadable number, date or key. Put it in quotes.") from None
    if not isinstance(document, dict):
        raise InputError(f"{source} must hold one object of keys and values.")
    return document


def _parse_json(text: str, source: str) -> Any:
    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _check_keys((key for key, _ in pairs), source)
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=to_dict)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{_explain_json(error)}."
        ) from None


def _explain_json(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not rest.strip():
        return "it ends too early"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if before.endswith(",") and rest.startswith(("}", "]")):
        return "JSON has no comma before a closing bracket"
    if rest[0] in "'\u2018\u2019\u201c\u201d":
        return "JSON takes only straight double quotes"
    if not rest[0].isprintable() and not rest[0].isascii():
        return f"there is an invisible character, U+{ord(rest[0]):04X}"
    if rest.startswith("```"):
        return _FENCE
    if not before:
        return "it must start with {, unless its name ends in .yaml"
    return error.msg.removesuffix(" at")


def _parse_yaml(text: str, source: str) -> Any:
    import yaml

    try:
        pending = [yaml.compose(text, yaml.SafeLoader)]
        for node in pending:
            if isinstance(node, yaml.MappingNode):
                _check_keys((key.value for key, _ in node.value if key.value != "<<"), source)
                pending.extend(value for _, value in node.value)
            elif isinstance(node, yaml.SequenceNode):
                pending.extend(node.value)
            if len(pending) > _MAX_YAML_VALUES:
                raise InputError(f"{source} has more than {_MAX_YAML_VALUES:,} values, counting aliases.")
        return json.loads(json.dumps(yaml.safe_load(text), default=str))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InputError(f"{source} is not valid YAML{place}: {_explain_yaml(error, text)}.") from None
    except yaml.YAMLError:
        raise InputError(f"{source} is not valid YAML: it holds a control character.") from None


def _explain_yaml(error: "MarkedYAMLError", text: str) -> str:
    problem = error.problem or ""
    if "single document" in (error.context or ""):
        return "it holds more than one document"
    if "'\\t'" in problem:
        return "indent with spaces, not tabs"
    if "'`'" in problem:
        return _FENCE
    if "\N{NO-BREAK SPACE}" in text:
        return "it has a no-break space (U+00A0), which YAML does not take for a space"
    # The parser puts what it found in quotes, and that may be part of a token.
    return re.sub(r"""['"].*['"]""", "…", problem)


def _check_keys(keys: Iterable[str], source: str) -> None:
    seen = set()
    for key in keys:
        if "\N{NO-BREAK SPACE}" in key:
            raise InputError(f"{source} has a no-break space (U+00A0) in or before a key.")
        if key in seen:
            raise InputError(f"{source} has the key `{key[:40]}` twice in one object.")
        seen.add(key)
