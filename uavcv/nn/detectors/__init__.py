"""Detector architectures that Ultralytics does not provide."""
