"""`jkv serve`: gRPC and HTTP in this process, and the engine in a child process."""
