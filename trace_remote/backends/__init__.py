"""Where the engine runs: in this process, or on NDIF."""
