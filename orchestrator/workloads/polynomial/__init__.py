"""A polynomial fit: next to no parameters, and a very large batch made on the host in each step."""
