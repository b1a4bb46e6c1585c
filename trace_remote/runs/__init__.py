"""Take experiments over many facts: find their runs in a store, resume them, and report progress."""
