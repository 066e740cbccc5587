"""YAML without its surprises: no octal, dates, base 60, duplicate keys or unbounded nesting."""

import re
from typing import Any, ClassVar

import yaml

from ottad.errors import UsageError

MAX_DEPTH = 16
MAX_NODES = 50_000


class _Refused(yaml.MarkedYAMLError):
    """Our own complaints, which unlike PyYAML's never quote a value."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]
    depth = 0
    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        mark = event.start_mark
        self.depth += 1
        self.nodes += 1
        if self.depth > MAX_DEPTH or self.nodes > MAX_NODES:
            raise _Refused(None, None, f"over {MAX_DEPTH} levels deep or {MAX_NODES} values long", mark)
        if isinstance(event, yaml.AliasEvent) and not isinstance(self.anchors.get(str(event.anchor)), yaml.ScalarNode):
            raise _Refused(None, None, "an alias may stand only for a single value; quote a `*`", mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for name, _ in node.value:
            if str(name.value) in seen:
                raise _Refused(None, None, f"duplicate key `{name.value}`", name.start_mark)
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|",
    "bool": r"true|false",
    "int": r"[-+]?(0|[1-9]\d{0,17})",
    "float": r"[-+]?((\d+\.\d*|\.\d+)(e[-+]?\d+)?|\d+e[-+]?\d+|\.inf)|\.nan",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$", re.I | re.A), None)


def parse(text: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = "not valid YAML; indent with spaces, not tabs, and quote values that hold `: ` or `#`"
        raise UsageError(f"{origin}{place}: {error.problem if isinstance(error, _Refused) else hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError):  # the last four: explicit tags
        raise UsageError(f"{origin}: not plain YAML text; save it as UTF-8") from None
