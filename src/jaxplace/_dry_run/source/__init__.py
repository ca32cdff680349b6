"""Reads the program's source to say where a value goes, and what a branch would do."""
