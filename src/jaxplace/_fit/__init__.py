"""`jaxplace fit`: a dry run that keeps off the user's files and ends by itself, and its verdict."""
