"""From a file to its records: one module for each format."""
