"""Images: their sources, pixels, augmentation and encoder."""
