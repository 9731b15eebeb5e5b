"""Shared infrastructure: detections, errors, atomic output, parallel jobs and the cache."""
