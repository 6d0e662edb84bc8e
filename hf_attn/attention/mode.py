"""`ForwardMode`: what kind of work a forward holds."""

from enum import Enum


class ForwardMode(Enum):
    EXTEND = "extend"  # training or prefill: samples bring several tokens, or their first
    DECODE = "decode"  # every sample adds one token to cached ones
    MIXED = "mixed"  # both, as continuous batching sends them
    IDLE = "idle"  # no real token
