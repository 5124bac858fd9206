"""What happens to requests and models when a worker dies or hangs."""
