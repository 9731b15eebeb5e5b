"""Geolocation of detections: ground projection, photo registration and deduplication."""
