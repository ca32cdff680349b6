"""Lets a dry run load weights and data sets that are larger than this machine's memory.

`weights` patches the functions that read such files, and `unread` is the kind of array that they then return.
"""
