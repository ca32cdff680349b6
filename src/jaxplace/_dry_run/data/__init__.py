"""Lets a dry run load data that is larger than this machine's memory, or is not on this machine.

`weights` patches the functions that read large files, and `unread` is the kind of array that they return.

`declared` builds what `--data` declares. `files` serves the paths among that and `functions` the dotted
names, with made-up `arrays`, `sequences` and `text`. When a program dies for want of data, `absent` writes
the declaration.
"""
