"""The config's schema and its files. Imports no torch, so that an error answers at once."""
