"""The `jkv.v1` gRPC messages and stubs, written by scripts/generate_protos.py."""
