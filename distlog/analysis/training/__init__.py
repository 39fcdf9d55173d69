"""Steps and evictions."""
