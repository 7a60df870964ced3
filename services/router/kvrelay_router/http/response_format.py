"""OpenAI's way to ask for JSON."""

from typing import Any, Literal

from pydantic import Field

from kvrelay_router.constraints import Constraint, schema_constraint
from kvrelay_router.field_checks import invalid
from kvrelay_router.http.body import Fields

_FIELD = "response_format"


class NamedSchema(Fields):
    body: dict[str, Any] = Field(alias="schema")
    name: str | None = Field(None, description="A label that the model does not see.")
    description: str | None = Field(None, description="A label that the model does not see.")
    strict: bool | None = Field(None, description="The schema is enforced either way.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def to_constraints(self) -> list[Constraint]:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid(_FIELD, 'must hold a json_schema exactly when its type is "json_schema"')
        if self.type == "text":
            return []
        schema = self.json_schema.body if self.json_schema else {"type": "object"}
        return [schema_constraint(_FIELD, schema)]
