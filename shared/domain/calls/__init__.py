"""What is stored about model calls: their cost, failures and refusals."""
