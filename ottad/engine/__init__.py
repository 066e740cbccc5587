"""One batch from start to finish, for one adapted state. The daemon, replay and the wrapper all run this."""

from ottad.engine.opening import open_model
from ottad.engine.step import Engine

__all__ = ["Engine", "open_model"]
