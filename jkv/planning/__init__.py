"""`jkv plan`: what fits a device and how fast it can be, from a config alone."""
