"""The ranks' ledgers of collectives, laid side by side."""
