"""The built-in models, and how any model is built, called and given its starting weights."""
