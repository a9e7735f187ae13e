"""Training a backbone and a head together, from the photos."""
