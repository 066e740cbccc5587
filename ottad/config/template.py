"""A config as commented YAML: what was set, and every other key with its default, commented out."""

import json
from typing import Any

from pydantic import BaseModel

from ottad.config.loader import section_of
from ottad.config.schema import Config

_EXAMPLES = {
    "checkpoint": "gate.safetensors",
    "labels": "labels.txt",
    "calibration": "site.safetensors",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "resize": "squash",
    "name": "door",
    "uri": "rtsp://viewer@camera.example/stream",
    "password_env": "DOOR_PASSWORD",
    "regions": [{"name": "left", "roi": [0, 0, 0.5, 1]}, {"name": "right", "roi": [0.5, 0, 0.5, 1]}],
    "model": {"name": "local-dir:door-model"},
    "certificate": "door.pem",
    "max_fps": 5,
    "gflops_per_s": 40,
    "memory_mb": 2000,
    "latency_ms": 500,
    "host": "localhost",
    "dir": "/var/lib/ottad",
}
_COMMENT_COLUMN = 40


def commented(config: Config) -> str:
    lines = ["# ottad's config. A key that is commented out shows its default, or an example."]
    for name, field in Config.model_fields.items():
        section, value = section_of(field.annotation), getattr(config, name)
        if section is None or name in ("replay", "sweep"):
            continue
        lines += ["", f"{name}:" if value else f"# {name}:"]
        for entry in (value or [None]) if name == "sources" else [value]:
            lines += _entries(section, entry, listed=name == "sources")
    return "\n".join(lines) + "\n"


def _entries(section: type[BaseModel], entry: BaseModel | None, *, listed: bool) -> list[str]:
    given: dict[str, Any] = entry.model_dump(mode="json", exclude_unset=True) if entry else {}
    lines = []
    for position, (name, field) in enumerate(section.model_fields.items()):
        default = None if field.is_required() or field.default_factory else field.default
        value = given.get(name, _EXAMPLES.get(name) if default is None else default)
        indent = "  " + ("" if not listed else "  " if position else "- ")
        text = (
            "off" if name in given and value is None else "" if value is None else json.dumps(value, ensure_ascii=False)
        )
        setting = f"{name}: {text}"
        line = f"{indent}{setting}" if name in given else f"{indent}# {setting}" if entry else f"# {indent}{setting}"
        lines.append(f"{line:{_COMMENT_COLUMN}}  # {field.description}")
    return lines
