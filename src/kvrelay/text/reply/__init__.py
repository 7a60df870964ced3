"""What a chat reply is made of: reasoning, content and tool calls. Parsers and grammars."""
