"""The method that ottad runs by default. See docs/auto.md."""
