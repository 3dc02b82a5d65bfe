"""The path from which pyLGM's manual imports effects."""

from nestla.effects import *  # noqa: F403
