"""Follows made-up values through the running program, so that none decides a verdict.

A value is *doubtful* if it was made up, or computed from one that was. On a device that is a hollow array. On
the host it is an instance of one of the classes in `numbers`, which behave as the plain types do, and pass
their doubt on to the results of operators. Functions such as `float` and `np.mean` always return plain types,
so rewritten code calls them through `calls`, which gives the doubt back.

`uses` hears when a doubtful value decides a size or a test. `loops/branches.py` then chooses the test's side.
`escapes` hears when one comes back without its doubt, as from a file.
"""
