"""These modules write and read a run's directory: its layout, spools and progress records."""
