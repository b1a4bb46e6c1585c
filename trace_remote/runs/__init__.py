"""Take experiments over many facts: jobs, resuming, progress, shards, and the study."""
