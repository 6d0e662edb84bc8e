"""A run of the command line: its settings, its model and data, and its folder."""
