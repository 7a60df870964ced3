"""Decides, for one chat, how its reply is constrained and read."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.sampling.params import Grammar
from kvrelay.text.chat import Chat
from kvrelay.text.reply.formats import HERMES, THINK_CLOSER, THINK_OPENER, Thinking
from kvrelay.text.reply.grammar import reply_grammar
from kvrelay.text.reply.shape import ReplyShape
from kvrelay.text.tokenizer import Tokenizer

# Enough for a marker and the newlines after it, even at a byte for each token.
_PROMPT_END_TOKENS = 16


class ReplyPlan(NamedTuple):
    shape: ReplyShape
    grammar: Grammar | None  # for the whole reply
    marker_ids: frozenset[int]  # tokens that the parser needs as text, even if they are special


def plan_reply(
    tokenizer: Tokenizer, chat: Chat, prompt: Sequence[int], content: Grammar | None
) -> ReplyPlan:
    """`prompt` is the chat's tokens, and `content` the caller's own grammar."""
    shape = ReplyShape(
        thinking=_thinking_after(tokenizer, chat, prompt),
        tool_use=chat.tool_use,
        call_format=tokenizer.template.call_format or HERMES,
        has_constrained_content=content is not None and chat.tool_use.mode != "required",
        separate_reasoning=chat.separate_reasoning,
        stream_reasoning=chat.stream_reasoning,
    )
    added_ids = tokenizer.added_ids
    marker_ids = frozenset(added_ids[marker] for marker in shape.markers if marker in added_ids)
    return ReplyPlan(shape, reply_grammar(shape, content, added_ids), marker_ids)


def _thinking_after(tokenizer: Tokenizer, chat: Chat, prompt: Sequence[int]) -> Thinking:
    """Templates open the reasoning to force it, and close it to skip it."""
    if tokenizer.thinking is Thinking.NEVER:
        return Thinking.NEVER
    if chat.continue_final_message and (begun := chat.messages[-1].content.strip()):
        is_open = begun.startswith(THINK_OPENER) and THINK_CLOSER not in begun
        return Thinking.OPENED if is_open else Thinking.NEVER
    ending = b"".join(map(tokenizer.vocabulary.bytes_of, prompt[-_PROMPT_END_TOKENS:])).rstrip()
    if ending.endswith(THINK_OPENER.encode()):
        return Thinking.OPENED
    return Thinking.NEVER if ending.endswith(THINK_CLOSER.encode()) else tokenizer.thinking
