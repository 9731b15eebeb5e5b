"""Classification of images, windows and objects with backbone features and a classic head."""
