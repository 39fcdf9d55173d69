"""Supervises the helper processes, and ends a job: verdict, merge, exports, upload and copy."""
