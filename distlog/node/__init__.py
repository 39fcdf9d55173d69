"""The node process and the watcher observe ranks from outside, and speak while the job runs."""
