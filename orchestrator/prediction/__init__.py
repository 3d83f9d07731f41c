"""What `orchestrator.predict` builds on: finding a trained model, and writing its answers."""
