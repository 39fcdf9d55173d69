"""What the job logs, warns of and prints."""
