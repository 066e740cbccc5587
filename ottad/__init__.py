"""Online test-time adaptation for cameras on edge devices."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ottad.bus.messages import Change, Event, Prediction, Status
    from ottad.bus.subscriber import Gap, Subscriber
    from ottad.wrapper import Adaptive

__all__ = ["Adaptive", "Change", "Event", "Gap", "Prediction", "Status", "Subscriber"]
_HOMES = {"Adaptive": "wrapper", "Gap": "bus.subscriber", "Subscriber": "bus.subscriber"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that a subscriber never pays for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'ottad' has no attribute {name!r}")
    return getattr(import_module(f"ottad.{_HOMES.get(name, 'bus.messages')}"), name)
