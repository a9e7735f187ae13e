"""Pretrained networks, their stages and their fast paths. They know nothing of data sets or caches."""
