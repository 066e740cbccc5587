"""Cameras, daemons and photos to try ottad with. The tests use them too."""
