"""Statistics and assessments of located objects, by zone."""
