"""Object detection in images of any size."""
