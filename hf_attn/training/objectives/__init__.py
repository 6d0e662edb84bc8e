"""What is trained for: a row's samples, and their loss."""
