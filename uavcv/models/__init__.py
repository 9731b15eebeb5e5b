"""Model loading, export and inference."""
