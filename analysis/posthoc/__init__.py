"""What is fitted after training: member weights, a temperature and a subset."""
