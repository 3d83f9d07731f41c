"""Copies run folders to MLflow. The folder is the record; training never waits for the store."""
