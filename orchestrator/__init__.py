"""Config, command line, training loop, Ray and MLflow."""
