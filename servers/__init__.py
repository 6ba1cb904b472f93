"""What listens: the local model process and its engine."""
