"""These integrations record what the job logs, warns of and prints."""
