"""Where the aligned weights stand, and what moves them on. Status prints the phase."""

from typing import Literal

Phase = Literal["source", "learning", "keeping", "letting go"]
Happening = Literal["update", "sure", "eased", "restart"]

_NEXT: dict[Phase, dict[Happening, Phase]] = {
    "source": {"update": "learning"},
    "learning": {"sure": "keeping", "eased": "letting go", "restart": "source"},
    "keeping": {"update": "learning", "eased": "letting go", "restart": "source"},
    "letting go": {"update": "learning", "sure": "keeping", "restart": "source"},
}

ACTIVITIES: dict[Phase, tuple[str, str]] = {
    "learning": ("learning", "varied scenes still get unsure answers"),
    "keeping": ("correcting", "what it has learned makes answers sure again"),
    "letting go": ("correcting", "the frozen model is sure again, so the weights are going back to it"),
}


def after(phase: Phase, happening: Happening) -> Phase:
    """`sure` is said of the adapted model alone, and `eased` of the frozen one too."""
    return _NEXT[phase].get(happening, phase)
