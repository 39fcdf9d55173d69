"""From spools to the merged Parquet file, the manifest and job.log."""
