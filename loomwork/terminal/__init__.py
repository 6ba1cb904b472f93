"""What the commands show: progress and logs on stderr, data on stdout."""
