"""Plumbing that every layer uses: errors, files, validation, progress and settings."""
