"""Training on several processes: replicas and shards."""
