"""Files and URIs."""
