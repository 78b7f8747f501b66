"""A toy checkpoint that speaks: random weights, with the output head fitted to recite a few conversations."""

from longcat_ascend.toy.build import toy_checkpoint
from longcat_ascend.toy.conversations import CONVERSATIONS, TOOL_LOOP, Conversation

__all__ = ["CONVERSATIONS", "TOOL_LOOP", "Conversation", "toy_checkpoint"]
