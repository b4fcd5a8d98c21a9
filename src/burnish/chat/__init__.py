"""Turns text and conversations into token ids and targets. No other package calls the tokenizer or processor."""

from burnish.chat.chat import CAPABILITIES, Chat, Prompt

__all__ = ["CAPABILITIES", "Chat", "Prompt"]
