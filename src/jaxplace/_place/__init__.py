"""Places, scopes, and how they reach threads and processes."""
