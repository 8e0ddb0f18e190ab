"""Where evicted pages go: host memory, then disk."""
