"""C99 headers in floating point and in integers, and their self-test."""
