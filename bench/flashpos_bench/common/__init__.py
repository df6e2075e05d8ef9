"""Utilities shared by several commands: input validation, output files, terminal output and worker processes."""
