"""Picks a sweep's winner and judges it, from the trials' stored predictions."""
