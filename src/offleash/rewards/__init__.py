"""What is added to correctness."""
