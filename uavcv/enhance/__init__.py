"""Color space conversion and image enhancement."""
