"""Views of a Report: terminal, script, Markdown, HTML, JUnit; saving, merging and comparing runs."""
