"""Typed event kinds, their encoding, and rank sets."""
