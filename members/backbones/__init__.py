"""Members that share a pretrained backbone."""
