"""What runs on a node during a trial. It needs neither Ray nor pydantic."""
