"""Answers as people read them: terminal, charts, HTML."""
