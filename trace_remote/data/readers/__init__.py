"""Facts and edit requests from files and tables."""
