"""Merges spools into a Parquet file, the manifest and job.log, and reads that file."""
