"""One loader per file format, all giving the same Teacher."""
