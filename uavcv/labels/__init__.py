"""Readers and writers of label and object formats, with `Dataset` as the common type."""
