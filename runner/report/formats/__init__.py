"""Tables as Markdown, HTML, LaTeX and CSV. In each, whatever a cell says stays text."""
