"""The functions that a chat offers to the model, and the limits on them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kvrelay.errors import InvalidRequest

MAX_TOOLS = 512
MAX_TOOLS_CHARACTERS = 512 * 2**10
MAX_SCHEMA_DEPTH = 64

# Wider than OpenAI's, since MCP servers use dots and slashes. None of these needs escaping in JSON.
NAME_PATTERN = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema; None takes no arguments
    strict: bool = False  # hold the arguments to the schema even when the call is optional

    def __post_init__(self) -> None:
        if not NAME_PATTERN.fullmatch(self.name):
            raise InvalidRequest(
                "Each name in tools must be 1 to 128 letters, digits or any of _.:/-, "
                f"not {self.name[:200]!r}.",
                "tools",
            )
        schema = self.parameters or {}
        if schema.get("type", "object") != "object":
            raise InvalidRequest(
                f'In tools, the parameters of {self.name} must have the type "object".', "tools"
            )
        if _nests_deeper(schema, MAX_SCHEMA_DEPTH):
            raise InvalidRequest(
                f"In tools, the parameters of {self.name} may nest at most {MAX_SCHEMA_DEPTH} "
                "objects and arrays.",
                "tools",
            )

    def for_template(self) -> dict[str, Any]:
        """Templates index the description and the parameters without checking for them."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {
            "type": "function",
            "function": {
                "name": self.name,
                "description": self.description or "",
                "parameters": dict(parameters),
            },
        }


@dataclass(frozen=True, slots=True)
class ToolUse:
    """Which calls the next reply may make."""

    tools: Sequence[Tool] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    named: str | None = None  # with "required": exactly one call, to this tool
    parallel: bool = True

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequest(
                f"tools may hold at most {MAX_TOOLS} functions, not {len(self.tools)}.", "tools"
            )
        size = sum(len(json.dumps(tool.for_template(), ensure_ascii=False)) for tool in self.tools)
        if size > MAX_TOOLS_CHARACTERS:
            raise InvalidRequest(
                f"tools may take at most {MAX_TOOLS_CHARACTERS} characters as JSON, not {size}.",
                "tools",
            )
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise InvalidRequest("Each function in tools must have its own name.", "tools")
        if self.mode == "required" and not names:
            raise InvalidRequest("tool_choice asks for a call, but tools is empty.", "tool_choice")
        if self.named is not None and self.named not in names:
            raise InvalidRequest(
                f"tool_choice names {self.named[:200]!r}, which is not in tools.", "tool_choice"
            )

    @property
    def shown(self) -> Sequence[Tool]:
        """All of them even when one is named, so that the prompt's prefix stays cached."""
        return () if self.mode == "none" else self.tools

    @property
    def callable(self) -> Sequence[Tool]:
        return [tool for tool in self.shown if self.named in (None, tool.name)]

    @property
    def allows_several(self) -> bool:
        return self.parallel and self.named is None


def _nests_deeper(schema: Mapping[str, Any], most: int) -> bool:
    level: list[Any] = [schema]
    for _ in range(most):
        level = [
            child
            for parent in level
            for child in (parent if isinstance(parent, list) else parent.values())
            if isinstance(child, dict | list)
        ]
        if not level:
            return False
    return True
