"""From a file and `--set` flags to a checked `Config`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from ottad.config import places, uris, yaml_text
from ottad.config.schema import Config
from ottad.errors import UsageError, suggest

MAX_BYTES = 256 * 1024
_PATH_KEYS = ("checkpoint", "labels", "calibration", "dir", "secret_key", "clients", "spans")


def load_config(path: Path | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Relative paths start at the file's folder if they are in the file, and here if they are overrides."""
    tree = _read(path) if path else {}
    for dotted, value in (overrides or {}).items():
        _assign(tree, dotted, _anchored(dotted.rpartition(".")[2], value))
    return validate(Config, tree, base=path.absolute().parent if path else Path.cwd())


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        dotted, equals, text = assignment.partition("=")
        if not equals or not uris.NAME.fullmatch(dotted.strip()):
            raise UsageError("--set takes dotted.key=value, as in --set budget.max_batch=8")
        overrides[dotted.strip()] = yaml_text.parse(text, f"--set {dotted}")
    return overrides


def validate[Model: BaseModel](model: type[Model], tree: Any, *, under: str = "", base: Path | None = None) -> Model:
    """Raise a `UsageError` that names every bad key. Values are never quoted: one may be a password."""
    try:
        return model.model_validate(tree, context=base)
    except ValidationError as error:
        raise UsageError("\n".join(_explain(model, problem, under) for problem in error.errors()[:10])) from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read the config {path}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is over {MAX_BYTES // 1024} KiB, the limit for a config")
    tree = yaml_text.parse(text, str(path))
    if not isinstance(tree, dict | None):
        raise UsageError(f"{path} should hold sections such as `model:` and `sources:`")
    return tree or {}


def _anchored(name: str, value: Any) -> Any:
    """An override's relative paths, made absolute before the file's folder can claim them."""
    if isinstance(value, dict):
        return {key: _anchored(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_anchored(name, item) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if name == "name" and value.startswith("local-dir:"):
        return "local-dir:" + _anchored("dir", value.removeprefix("local-dir:"))
    is_file = name in ("uri", "sources") and not uris.is_live(value) and uris.redact(value) == value
    return str(places.anchored(value, Path.cwd())) if is_file or name in _PATH_KEYS else value


def _assign(tree: Any, dotted: str, value: Any) -> None:
    *parents, last = dotted.split(".")
    try:
        for name in parents:
            if isinstance(tree, dict) and tree.get(name) is None:
                tree[name] = {}
            if isinstance(tree, list) and isinstance(tree[int(name)], str | int):  # a source given as a bare URI
                tree[int(name)] = {"uri": tree[int(name)]}
            tree = tree[int(name) if isinstance(tree, list) else name]
        tree[int(last) if isinstance(tree, list) else last] = value
    except (TypeError, ValueError, IndexError):
        raise UsageError(f"can't set `{dotted}`: the config has no such section or list item") from None


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The section that a key holds, alone, in a list or as an option."""
    kinds = (annotation, *get_args(annotation))
    return next((k for k in kinds if not get_args(k) and isinstance(k, type) and issubclass(k, BaseModel)), None)


def _explain(root: type[BaseModel], problem: Any, under: str) -> str:
    where = problem["loc"]
    dotted = ".".join(uris.redact(str(part)) for part in (*filter(None, [under]), *where))
    if problem["type"] == "extra_forbidden":
        section = root
        for name in filter(lambda part: isinstance(part, str), where[:-1]):
            section = section_of(section.model_fields[name].annotation) or section
        for name, field in root.model_fields.items():
            if (home := section_of(field.annotation)) and where[-1] in home.model_fields:
                return f"unknown key `{dotted}`; did you mean `{name}.{where[-1]}`?"
        return f"unknown key `{dotted}`{suggest(str(where[-1]), section.model_fields)}"
    if problem["type"] == "missing":
        return f"`{dotted}` is missing"
    if problem["type"] == "model_type":
        return f"`{dotted}` should be a section, with its keys indented under it"
    message = problem["msg"].removeprefix("Value error, ")
    for subject in ("Input ", "String ", "List ", "Tuple ", "Value "):
        message = message.removeprefix(subject)
    return f"`{dotted}` {message}"
