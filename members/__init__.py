"""Models, data, diversity terms and the members that share a device."""
