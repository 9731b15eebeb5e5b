"""Mission planning and upload, file transfer from the drone, and alerts."""
