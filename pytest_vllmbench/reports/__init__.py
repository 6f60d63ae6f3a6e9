"""Terminal, Markdown, HTML, exports and imports."""
