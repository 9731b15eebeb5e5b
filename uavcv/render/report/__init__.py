"""A self-contained HTML report of a survey's images, objects, zones and metrics."""
