"""Imagery from an XYZ tile service."""
