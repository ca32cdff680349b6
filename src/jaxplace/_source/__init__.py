"""Reads Python source and edits it by byte range, for `lint` and `fit` alike."""
