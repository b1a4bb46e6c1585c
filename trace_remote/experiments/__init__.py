"""Each experiment plans the branches for a fact, and labels the engine's answer."""
