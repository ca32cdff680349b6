"""Reads Python source and edits it by byte range, for `lint` and `fit` alike.

A file is parsed once, into a `tree` that can be walked upwards, and `names` and `module` say what its
expressions refer to. Where that cannot be known the answer is "unknown", and a rule then stays silent or a
fix is unsafe. `paths` proves what holds on every path. Edits replace ranges of bytes, so a file keeps its
encoding, line ends and comments.
"""
