"""A view is a source's whole picture, or one of its regions."""

Box = tuple[float, float, float, float]
"""Left, top, width and height, as fractions of a picture."""

ALL_OF_IT: Box = (0, 0, 1, 1)

WHOLE = ""
"""In place of a region's name, for a source that has none."""


def view_name(source: str, region: str | None) -> str:
    return f"{source}/{region}" if region else source
