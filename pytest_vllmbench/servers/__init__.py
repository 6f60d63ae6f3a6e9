"""Starting, watching and stopping servers."""
