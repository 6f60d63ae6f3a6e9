"""Following a shell script to the command that starts its server, without running any of it."""
