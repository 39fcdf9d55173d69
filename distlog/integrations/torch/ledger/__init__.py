"""A rank's ledger of its collectives, sends and receives. It compares nothing."""
