"""These modules define the typed kinds of event, their encoding, and sets of ranks."""
