"""Options, console output and I/O shared by the commands."""
