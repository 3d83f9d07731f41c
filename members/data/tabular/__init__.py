"""Tables: how their columns become model inputs."""
