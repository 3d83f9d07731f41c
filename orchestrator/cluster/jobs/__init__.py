"""Runs a command on a cluster, through the Ray Jobs API."""
