"""The end of a job: the verdict, the merge, exports and the upload."""
