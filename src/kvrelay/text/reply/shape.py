"""What one reply may hold. Its parser and its grammar are both built from this."""

from dataclasses import dataclass, field

from kvrelay.text.reply.formats import HERMES, THINK_CLOSER, THINK_OPENER, CallFormat, Thinking
from kvrelay.text.tools import ToolUse


@dataclass(frozen=True, slots=True)
class ReplyShape:
    thinking: Thinking = Thinking.NEVER
    tool_use: ToolUse = field(default_factory=ToolUse)
    call_format: CallFormat = HERMES
    # Content under the caller's grammar is data: nothing in it can start a call.
    has_constrained_content: bool = False
    separate_reasoning: bool = True
    stream_reasoning: bool = True

    @property
    def may_omit_opener(self) -> bool:
        """Without its opener, a call could not be told from content that is JSON."""
        return self.call_format.may_omit_opener and not self.has_constrained_content

    @property
    def markers(self) -> tuple[str, ...]:
        """The parser must see these, even where they are special tokens."""
        thinking = () if self.thinking is Thinking.NEVER else (THINK_OPENER, THINK_CLOSER)
        return (*thinking, *(self.call_format.markers if self.tool_use.shown else ()))
