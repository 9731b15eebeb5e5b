"""Multi-object tracking in videos and image sequences."""
