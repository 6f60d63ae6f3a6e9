"""What tests hold: the bench, its runs, and the server."""
