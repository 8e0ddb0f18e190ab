"""The gRPC and HTTP servers, the client and batch jobs."""
