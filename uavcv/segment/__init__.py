"""Polygons from boxes and points, with SAM 2."""
