"""The tool call parser and the reasoning parser, and grammars that enforce their formats."""
