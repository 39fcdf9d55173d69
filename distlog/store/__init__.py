"""The run directory: its layout, the spools and the progress records."""
