"""What the tensors of each checkpoint format mean."""
