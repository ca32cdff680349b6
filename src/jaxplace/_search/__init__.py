"""Starts dry runs and reads their verdicts, once or in a search over sizes, hardware or edits."""
