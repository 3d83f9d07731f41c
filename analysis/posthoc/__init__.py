"""What is fitted after training: member weights, a temperature, a subset and a threshold."""
