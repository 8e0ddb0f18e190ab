"""`jkv batch`: answers each row of a file exactly once, however often the job is interrupted."""
