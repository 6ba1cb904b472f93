"""The sections of a job that stand by themselves. `job.py` puts them together."""
