"""vLLM's names for structured output: `structured_outputs`, and the older `guided_*`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from kvrelay_router.core import constraints
from kvrelay_router.core.constraints import Constraint
from kvrelay_router.entrypoints.http.fields import Fields, Items

_Schema = str | dict[str, Any] | None


class StructuredOutputs(Fields):
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "disable_fallback": (False, True),  # there is only one grammar back end
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_schema: _Schema = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = Field(None, description="In GBNF.")

    def to_constraints(self) -> list[Constraint]:
        prefix = "structured_outputs."
        found = _constraints(prefix, self.json_schema, self.regex, self.choice, self.grammar)
        if self.json_object:
            found.append(constraints.schema_constraint(f"{prefix}json_object", {"type": "object"}))
        return found


class GuidedFields(Fields):
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema = Field(None, description="The same as json_schema.")
    guided_regex: str | None = Field(None, description="The same as regex.")
    guided_choice: Items[str] | None = Field(None, description="The same as choices.")
    guided_grammar: str | None = Field(None, description="The same as ebnf.")

    def guided_constraints(self) -> list[Constraint]:
        older = self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar
        newer = self.structured_outputs.to_constraints() if self.structured_outputs else []
        return newer + _constraints("guided_", *older)


def _constraints(
    prefix: str, schema: _Schema, regex: str | None, choices: list[str] | None, grammar: str | None
) -> list[Constraint]:
    found = []
    if schema is not None and schema != "":  # {} allows any JSON
        found.append(constraints.schema_constraint(f"{prefix}json", schema))
    if regex:
        found.append(constraints.regex_constraint(f"{prefix}regex", regex))
    if choices is not None:
        found.append(constraints.choices_constraint(f"{prefix}choice", choices))
    if grammar:
        found.append(constraints.ebnf_constraint(f"{prefix}grammar", grammar))
    return found
