"""Frames in: reading, cutting, checking, queueing and scheduling them. No tensors."""
