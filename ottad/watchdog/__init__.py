"""Telling, without labels, when adaptation has gone wrong, and what to do then. No tensors, no I/O."""
