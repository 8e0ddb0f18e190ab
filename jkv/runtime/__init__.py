"""The jitted step, its buckets, page arrays, mesh and sampling."""
