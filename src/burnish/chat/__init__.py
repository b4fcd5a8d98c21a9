"""The one owner of the tokenizer or processor: text and conversations in, token ids and targets out."""

from burnish.chat.chat import CAPABILITIES, Chat, Prompt

__all__ = ["CAPABILITIES", "Chat", "Prompt"]
