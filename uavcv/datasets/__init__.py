"""Dataset loading, writing, tiling, splitting, cleaning, augmentation and auditing."""
