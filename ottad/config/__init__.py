"""Typed settings and their strict loading."""
