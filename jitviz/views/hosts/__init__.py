"""What a view needs from its host: the pump thread, display ids, and each notebook's ways."""
