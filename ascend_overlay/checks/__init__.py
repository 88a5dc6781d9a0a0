"""What `doctor` and `selftest` find out. Whatever loads torch does so in a child process."""
