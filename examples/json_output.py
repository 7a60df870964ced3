"""An answer that must fit a schema: python examples/json_output.py [HOST:PORT]"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

import kvrelay


class City(BaseModel, extra="forbid"):
    name: str = Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]
    is_capital: bool


target = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:30001"

with kvrelay.Client(target) as client:
    answer = client.chat(
        [{"role": "user", "content": "Describe the city of Paris in JSON."}],
        json_schema=City.model_json_schema(),
        temperature=0,
        max_new_tokens=100,
    )
print(repr(City.model_validate_json(answer.text)))
