"""Skills are named functions that an agent writes, calls, repairs and keeps."""
